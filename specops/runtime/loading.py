"""Loads a model by name or folder, and turns prompts into its tokens."""

import sys
from pathlib import Path
from typing import Any

import torch

from specops import _library
from specops._messages import HOW_TO_REBUILD
from specops.runtime.architecture import IMAGE_TYPES, check_config, unsupported
from specops.runtime.chat import ChatTokenizer
from specops.runtime.recurrent import SCANS
from specops.runtime.weights import quantize_model

# For each loader, the files of which any one shows that a download is in the cache.
WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"]
FILES = {
    "AutoConfig": ["config.json"],
    "AutoTokenizer": ["tokenizer.json", "tokenizer.model"],
    "AutoProcessor": ["preprocessor_config.json", "processor_config.json"],
    "AutoModelForCausalLM": WEIGHTS,
    "AutoModelForImageTextToText": WEIGHTS,
}


def _from_pretrained(kind: str, name: str, **options: Any) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ValueError(
            f"loading a model needs transformers ({error}). "
            'Run `pip install "transformers>=5.27"`, or `pip install ".[transformers]"` in the source folder'
        ) from None
    transformers.logging.disable_progress_bar()
    load = getattr(transformers, kind).from_pretrained
    if Path(name).is_dir():
        try:
            return load(name, trust_remote_code=False, **options)
        except Exception as error:  # each file format raises a type of its own
            raise ValueError(f"could not load {name}: {error}") from None
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).exists():
        raise ValueError(f"{name} is not a folder")
    if _is_cached(name, FILES[kind]):  # so that nothing waits for a network that is not there
        try:
            return load(name, trust_remote_code=False, local_files_only=True, **options)
        except OSError:
            pass
    transformers.logging.enable_progress_bar()
    try:
        return load(name, trust_remote_code=False, **options)
    except OSError as error:
        raise ValueError(
            f"could not fetch {name}: {str(error).splitlines()[0]}\n"
            "Check the name. With no network, fetch it on another machine:\n"
            f"    hf download {name} --local-dir FOLDER\n"
            "then copy that folder here and pass it: --model FOLDER, or make demo MODEL=FOLDER"
        ) from None


def _is_cached(name: str, files: list[str]) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return any(isinstance(try_to_load_from_cache(name, file), str) for file in files)


def check_model_name(name: str, device: str) -> Any:
    """Refuses what it can before any weights are fetched, and gives the config."""
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda: torch sees no GPU")
    if device == "cuda" and not _library.has_cuda():
        raise ValueError(f"--device cuda: this build has no CUDA kernels. To build them, {HOW_TO_REBUILD}")
    return load_config(name)


def load_config(name: str) -> Any:
    check_config(config := _from_pretrained("AutoConfig", name), name)
    _model_class(config, name)
    return config


def _model_class(config: Any, name: str) -> tuple[str, Any]:
    """Its loader's name, and its own class."""
    import transformers

    loaders = [("AutoModelForCausalLM", transformers.MODEL_FOR_CAUSAL_LM_MAPPING)]
    loaders += [("AutoModelForImageTextToText", transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)]
    for loader, classes in loaders[config.model_type in IMAGE_TYPES :]:
        if type(config) in classes:
            return loader, classes[type(config)]
    raise unsupported(name, f"its model type, {config.model_type!r}, is not that of a language model")


def has_scans(config: Any) -> bool:
    """Whether a model of this type may have recurrent layers."""
    return not SCANS.keys().isdisjoint(vars(sys.modules[_model_class(config, "it")[1].__module__]))


def load_model(name: str, device: str = "cpu", dtype: Any = "auto", weights: str | None = None) -> Any:
    if weights and device != "cpu":
        raise ValueError(f"--weights {weights} is for a CPU. On a GPU, name a model that torchao has quantised")
    kind, _ = _model_class(check_model_name(name, device), name)
    model, loading = _from_pretrained(kind, name, dtype=dtype, output_loading_info=True)
    if loading["missing_keys"]:  # transformers fills them with random numbers
        raise ValueError(f"{name} lacks weights that its model needs, such as {min(loading['missing_keys'])}")
    return quantize_model(model, weights, in_place=True) if weights else model.to(device)


def takes_images(name: str) -> bool:
    return _from_pretrained("AutoConfig", name).model_type in IMAGE_TYPES


def load_processor(name: str) -> Any:
    try:
        processor = _from_pretrained("AutoProcessor", name)
    except ImportError as error:
        raise ValueError(f"the processor of {name} needs a package: {' '.join(str(error).split())}") from None
    if not hasattr(processor, "image_processor"):  # transformers falls back on the tokenizer
        raise ValueError(f"{name} has no image processor")
    return processor


def load_tokenizer(name: str) -> Any:
    tokenizer = _from_pretrained("AutoTokenizer", name)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of a folder without the files
        raise ValueError(f"{name} has no tokenizer")
    return tokenizer


def encode(tokenizer: Any, prompt: str) -> list[int]:
    """As a user's turn, if the model has a chat template. What it says stays text."""
    chat = ChatTokenizer(tokenizer)
    text = chat.escape(prompt)
    if chat.has_template:
        return chat.encode(chat.render([{"role": "user", "content": text}]), add_special_tokens=False)
    return chat.encode(text, add_special_tokens=True)

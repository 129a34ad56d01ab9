"""llama.cpp as a contender. It needs `llama-cpp-python` and `gguf`."""

import ctypes
import importlib.util
import json
import math
import subprocess
import sys
import time
import zlib
from pathlib import Path

import torch

from specops.comparison import Stopwatch

LOOKED_UP = 3  # tokens a pass: its repacked products take rows in fours, and 3 rows cost more than 4
FLASH_ATTENTION = True
TURN_TOKENS = 16
SPIN_SECONDS = 0.03  # an idle OpenMP thread spins for less than this before it sleeps


def require(model):
    if missing := [name for name in ("llama_cpp", "gguf") if importlib.util.find_spec(name) is None]:
        raise ValueError(f"{missing[0]} is not installed: see docs/benchmarks.md, or choose other --contenders")
    if model.device.type != "cpu" or model.config.model_type != "llama":
        raise ValueError("llama.cpp is compared only for Llama models on a CPU: choose other --contenders")


def write_gguf(model, path):
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")  # we pass token ids
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, and not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = weight.detach().to(torch.float16 if weight.dim() == 2 else torch.float32)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_file(model, kind, folder):
    """It is made once. `kind` is one of llama.cpp's types, such as "Q4_0"."""
    samples = [weight.detach().flatten()[-64:].float() for weight in model.parameters()]  # a name may be used again
    path = folder / f"{Path(model.name_or_path).name}-{zlib.crc32(torch.cat(samples).numpy()):08x}-{kind}.gguf"
    if path.exists():
        return path
    print(f"writing {path}", file=sys.stderr)
    folder.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    if kind == "F16":
        write_gguf(model, partial)
    else:
        import llama_cpp

        llama_cpp._logger.set_verbose(False)
        source, options = gguf_file(model, "F16", folder), llama_cpp.llama_model_quantize_default_params()
        options.ftype, options.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), torch.get_num_threads()
        if llama_cpp.llama_model_quantize(bytes(source), bytes(partial), ctypes.byref(options)):
            raise ValueError(f"llama.cpp cannot make {kind} of {source}")
    return partial.replace(path)


class Worker(subprocess.Popen):
    """A process of `llama_cpp_worker.py`, which ends with the `with` block. Calling it calls a method there."""

    def __init__(self, path, positions):
        options = json.dumps([str(path), positions, torch.get_num_threads(), FLASH_ATTENTION])
        command = [sys.executable, Path(__file__).with_name("llama_cpp_worker.py"), options]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self("prefill", [0])  # so that its loading slows nobody's turn

    def __call__(self, *call):
        time.sleep(SPIN_SECONDS)
        print(json.dumps(call), file=self.stdin, flush=True)
        if not (answer := self.stdout.readline()):
            raise ValueError(f"llama.cpp ended with status {self.wait()}")
        time.sleep(SPIN_SECONDS)
        return json.loads(answer)


class LlamaCpp:
    """It takes one request at a time, and cancels it after `most` tokens. Several may share a worker."""

    def __init__(self, worker, looked_up=0, most=math.inf):
        self.worker, self.looked_up, self.most = worker, looked_up, most

    def run(self, requests):
        (request,), stopwatch = requests, Stopwatch(requests)
        while (count := min(request.room, TURN_TOKENS, self.most - len(request.result.tokens))) > 0:
            sampling, seed = request.sampling, (request.seed + len(request.tokens)) % 2**31
            options = sampling.temperature, seed, [*(sampling.stop_tokens or ())], self.looked_up
            for tokens, seconds in self.worker("decode", request.tokens, count, *options):
                stopwatch.add([tokens], seconds)
            yield
        request.finish("cancelled")  # unless it has a reason already

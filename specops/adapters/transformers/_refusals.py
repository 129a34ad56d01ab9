"""What a call may hold. Whatever is not known here to be honoured or harmless is refused."""

from typing import Any

import torch
from torch import Tensor

from specops.runtime.architecture import IMAGE_TYPES
from specops.runtime.sampling import UNSUPPORTED_FILTERS

# Most of these reach us as logits processors, stopping criteria or rows of the batch.
HONOURED = (
    "do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "renormalize_logits",
    "sequence_bias", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens",
    "max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time", "stop_strings",
    "bos_token_id", "eos_token_id", "pad_token_id", "num_return_sequences", "return_dict_in_generate",
    "output_scores", "output_logits", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size",
    "encoder_repetition_penalty", "forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty",
    "remove_invalid_values", "guidance_scale", "watermarking_config", "use_mtp", "speculation_type",
    *UNSUPPORTED_FILTERS,
)  # fmt: skip
HARMLESS = (
    # They tune transformers' own speed.
    "use_cache", "prefill_chunk_size", "compile_config", "disable_compile", "max_cache_len",
    "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold",
    "assistant_lookbehind", "target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size",
    # They apply only beside something that is refused.
    "early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "low_memory",
    "cache_config", "continuous_batching_config", "decoder_start_token_id",
    # They say where the config came from.
    "transformers_version", "_from_model_config",
)  # fmt: skip
# The values, besides None and False, that a refused field may have. These caches all hold the same numbers.
OFF: dict[str, list[Any]] = {
    "num_beams": [1], "penalty_alpha": [0],
    "cache_implementation": ["dynamic", "offloaded", "static", "offloaded_static"],
}  # fmt: skip
KNOWN_INPUTS = ("attention_mask", "position_ids", "cache", "use_cache", "logits_to_keep")
WAY_OUT = "leave that out, or call generate without custom_generate"


def refusal(what: str, advice: str = WAY_OUT) -> ValueError:
    return ValueError(f"specops.generate cannot honour {what}: {advice}")


def check_config(model: Any, config: Any) -> None:
    from transformers import GenerationConfig

    if model.config.is_encoder_decoder:
        raise refusal(f"the encoder-decoder model {type(model).__name__}", "it runs causal language models")
    # A checkpoint's own further entries mean nothing to transformers either.
    fields = {name: getattr(config, name) for name in vars(GenerationConfig()) if name not in HONOURED + HARMLESS}
    refused = [
        f"{name}={value!r:.60}"
        for name, value in fields.items()
        if value is not None and value is not False and value not in OFF.get(name, ())
    ]
    if refused:
        raise refusal(", ".join(refused), "turn that off, or call generate without custom_generate")


def check_peft_names(model: Any) -> None:
    """PEFT passes `adapter_names` by hooks, which it leaves on the model after any error. So they come off here."""
    tables = [module._forward_pre_hooks for module in model.modules() if module._forward_pre_hooks]
    found = [
        (hooks, key) for hooks in tables for key in hooks if "adapter_names" in getattr(hooks[key], "keywords", ())
    ]
    for hooks, key in found:
        del hooks[key]
    if found:
        raise refusal("adapter_names", "choose one adapter for the batch with set_adapter")


def check_inputs(input_ids: Tensor, inputs: dict[str, Any]) -> None:
    from transformers import StaticCache

    if unknown := [name for name, value in inputs.items() if value is not None and name not in KNOWN_INPUTS]:
        raise refusal(", ".join(unknown))
    # transformers makes an empty cache for every call, and marks the caller's own. An empty static one is only room.
    cache: Any = inputs.get("cache")
    if getattr(cache, "_is_user_defined", False) and (type(cache) is not StaticCache or cache.get_seq_length()):
        raise refusal(
            "cache (past_key_values)", "it keeps its own; to continue a text, pass conversation=specops.Conversation()"
        )
    if input_ids.dim() != 2 or not input_ids.numel():
        raise refusal(f"input_ids of shape {list(input_ids.shape)}", "they must be [batch, length], and not empty")


def check_token_types(model: Any, input_ids: Tensor, inputs: dict[str, Any]) -> None:
    """Takes out the marks that a multimodal processor puts on image tokens, if they say what we would assume."""
    token = getattr(model.config, "image_token_id", None)
    if token is None:
        return
    is_image, given = (
        input_ids == token,
        {name: inputs.pop(name, None) for name in ("token_type_ids", "mm_token_type_ids")},
    )
    for name, marks in given.items():
        if marks is not None and not torch.equal(marks.long(), is_image.long()):
            raise refusal(f"these {name}", "they must be 1 at image tokens and 0 elsewhere")
    if IMAGE_TYPES.get(model.config.model_type) and given["token_type_ids"] is None and is_image.any():
        raise refusal("images without token_type_ids", "pass all that the processor gives")


def padding_of(input_ids: Tensor, mask: Tensor | None, positions: Tensor | None) -> list[int]:
    """How many tokens of padding each row starts with."""
    mask = torch.ones_like(input_ids, device="cpu") if mask is None else mask.cpu()
    if mask.shape != input_ids.shape:
        raise refusal(f"attention_mask of shape {list(mask.shape)}", f"input_ids have {list(input_ids.shape)}")
    padding = (mask == 0).sum(1, keepdim=True)
    counted = torch.arange(mask.shape[1], device="cpu") - padding
    if (wrong := (mask != (counted >= 0)).any(1) | (mask[:, -1] == 0)).any():
        raise refusal(
            f"the attention_mask of row {wrong.tolist().index(True)}, which has right padding, holes or no token",
            'it must be zeros and then ones, as from padding_side="left". With no mask, pad tokens count as zeros',
        )
    if positions is not None:
        fits = positions.shape[-2:] in (mask.shape, (1, mask.shape[1]))
        if not fits or ((positions.cpu() != counted) & (counted >= 0)).any():
            raise refusal("these position_ids", "they must count each row's tokens from 0")
    return padding[:, 0].tolist()

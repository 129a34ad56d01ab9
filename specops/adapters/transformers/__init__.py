"""`model.generate(..., custom_generate=specops.generate)`: our loop in the place of transformers' own."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from specops.adapters.transformers._decoding import decode
from specops.adapters.transformers._handover import HandedOver
from specops.adapters.transformers._refusals import (
    check_config,
    check_inputs,
    check_peft_names,
    check_token_types,
    padding_of,
    refusal,
)
from specops.decoding import Decoder
from specops.drafters.model import ModelDrafter
from specops.runtime.architecture import unwrapped
from specops.runtime.conversation import Conversation
from specops.runtime.sampling import SamplingParams
from specops.runtime.vision import token_features

__all__ = ["generate"]


@HandedOver
def generate(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    *,
    drafter: Any = "auto",
    decoder: Decoder | None = None,
    sampling: SamplingParams | Sequence[SamplingParams] | None = None,
    seed: int | Sequence[int] | None = None,
    grammar: Any = None,
    conversation: Conversation | Sequence[Conversation | None] | None = None,
    tokenizer: Any = None,
    assistant_tokenizer: Any = None,
    assistant_model: Any = None,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    """Pass this to `model.generate` as `custom_generate`. What it cannot honour raises a ValueError that names it.

    `model.generate` then also takes:
        drafter: as for `Decoder`.
        decoder: in its place, a `Decoder` of this model, such as one with `share=True`.
        sampling, seed, grammar, conversation: as for `Decoder.generate`. What `sampling` sets, and always its
            temperature, takes the place of transformers' option.

    With `return_dict_in_generate`, the output's `generations` has a `Generation` for each row.
    """
    try:
        check_peft_names(model)
        check_config(model, generation_config)
        encoded = dict(model_kwargs.pop("mm_encoder_outputs", None) or {})
        images = encoded.pop("image", None)
        check_token_types(model, input_ids, model_kwargs)
        check_inputs(input_ids, model_kwargs | encoded | {"synced_gpus": model_kwargs["synced_gpus"] or None})
        padding = padding_of(input_ids, model_kwargs.get("attention_mask"), model_kwargs.get("position_ids"))
        chosen = _choose_decoder(model, drafter, decoder, assistant_model, (tokenizer, assistant_tokenizer))
        with chosen.lock:
            return decode(
                chosen, input_ids, logits_processor, stopping_criteria, generation_config, padding=padding,
                streamer=streamer, has_limits=chosen is decoder, images=_features_by_row(model, input_ids, images),
                sampling=sampling, seed=seed, grammar=grammar, conversation=conversation,
            )  # fmt: skip
    finally:
        if streamer is not None:  # after an error too, or its reader would wait for ever
            streamer.end()


def _choose_decoder(model: Any, drafter: Any, decoder: Any, assistant: Any, tokenizers: tuple[Any, Any]) -> Decoder:
    given = {"drafter": drafter != "auto", "decoder": decoder is not None, "assistant_model": assistant is not None}
    if sum(given.values()) > 1:
        raise refusal(" together with ".join(name for name in given if given[name]), "pass one of them")
    if tokenizers[1] is not None and (assistant is None or tokenizers[0] is None):
        raise refusal("assistant_tokenizer", "it needs assistant_model and tokenizer")
    if assistant is not None:
        drafter = ModelDrafter(assistant, tokenizers=None if tokenizers[1] is None else tokenizers)
    if decoder is None:
        return Decoder(model, drafter, tokenizer=tokenizers[0])
    if not isinstance(decoder, Decoder) or unwrapped(decoder.model) is not model:
        got = "one of another model" if isinstance(decoder, Decoder) else type(decoder).__name__
        raise refusal("decoder", f"it must be a specops.Decoder of this model, got {got}")
    return decoder


def _features_by_row(model: Any, input_ids: Tensor, images: Any) -> list[Tensor] | None:
    """transformers has run the vision tower, and lists the batch's features in the order of their tokens."""
    if images is None:
        return None
    features = token_features(images)
    counts = (input_ids == model.config.image_token_id).sum(1).tolist()
    if sum(counts) != len(features):
        raise refusal(f"images of {len(features)} tokens", f"input_ids have {sum(counts)} image tokens")
    return list(features.split(counts))

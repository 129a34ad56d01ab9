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
from specops.drafters.published.loader import format_of, module_config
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
    """Runs speculative decoding inside transformers, as `model.generate(..., custom_generate=specops.generate)`.

    Do not call it yourself. transformers passes the first five arguments, and you give the others to `model.generate`,
    or to a text-generation `pipeline`. To wrap it, use `functools.partial`, because a function of your own gets no
    tokenizer to pass on.

    Greedy sequences, scores and logits are transformers' own, up to rounding. Samples have its distribution, from
    another random stream. Give at most one of `drafter`, `decoder`, `assistant_model` and `use_mtp=True`, which drafts
    with the MTP head in the model's checkpoint.

    Args:
        model: The causal language model whose `generate` was called.
        input_ids: `[B, length]`, the prompts, padded on the left.
        logits_processor: The call's logits processors. They are called only along the accepted path.
        stopping_criteria: The call's stopping criteria. They get one column of tokens at a time, as in transformers.
        generation_config: The call's `GenerationConfig`.
        drafter: Any drafter that `Decoder` takes, or its name. The default needs no second model.
        decoder: Your own `Decoder` of this model, which with `share=True` keeps what its drafter learns. Calls that
            share it take turns. By default each call makes a new one.
        sampling: A `SamplingParams` for all prompts, or a list with one for each. What it sets, and always its
            temperature, takes the place of transformers' option. What it leaves out is as the call has it.
        seed: One seed, or one for each prompt, as in `Decoder.generate`. By default seeds come from torch's generator.
        grammar: An XGrammar `CompiledGrammar` for all prompts, or a list with one or None for each.
        conversation: For each prompt, a `Conversation` whose KV cache it continues, or None. Pass the whole text again,
            and only what is new is read.
        tokenizer: The model's tokenizer, which stop strings, a JSON schema and each result's `text` need. With
            `decoder`, those use that decoder's tokenizer.
        assistant_tokenizer: The tokenizer of `assistant_model`, if it differs from the model's. It needs `tokenizer`
            too.
        assistant_model: A model to draft trees with. It may be Gemma 4's assistant, or with `speculation_type="dflash"`
            a DFlash model.
        streamer: A transformers streamer, which gets one column of tokens at a time. An error also ends its stream.
        **model_kwargs: The model's other inputs, such as `attention_mask` and encoded images.

    Returns:
        The prompts with their new tokens, `[rows, new_length]`, as transformers gives them. With
            `return_dict_in_generate=True` it is transformers' output without a `cache`, whose `generations` has a
            `Generation` for each row.

    Raises:
        ValueError: If the call has an option or an input that it cannot honour. The error names it, and comes before
            any decoding.
        RuntimeError: If it was not called by `model.generate`, or cannot find that call's arguments.
    """
    try:
        check_peft_names(model)
        check_config(model, generation_config)
        encoded = dict(model_kwargs.pop("mm_encoder_outputs", None) or {})
        images = encoded.pop("image", None)
        check_token_types(model, input_ids, model_kwargs)
        check_inputs(input_ids, model_kwargs | encoded | {"synced_gpus": model_kwargs["synced_gpus"] or None})
        padding = padding_of(input_ids, model_kwargs.get("attention_mask"), model_kwargs.get("position_ids"))
        tokenizers = tokenizer, assistant_tokenizer
        chosen = _choose_decoder(model, generation_config, drafter, decoder, assistant_model, tokenizers)
        with chosen.lock:
            return decode(
                chosen, input_ids, logits_processor, stopping_criteria, generation_config, padding=padding,
                streamer=streamer, has_limits=chosen is decoder, images=_features_by_row(model, input_ids, images),
                sampling=sampling, seed=seed, grammar=grammar, conversation=conversation,
            )  # fmt: skip
    finally:
        if streamer is not None:  # after an error too, or its reader would wait for ever
            streamer.end()


def _choose_decoder(
    model: Any, config: Any, drafter: Any, decoder: Any, assistant: Any, tokenizers: tuple[Any, Any]
) -> Decoder:
    given = {"drafter": drafter != "auto", "decoder": decoder is not None, "assistant_model": assistant is not None}
    given["use_mtp"] = bool(config.use_mtp) and drafter != "mtp"
    if sum(given.values()) > 1:
        raise refusal(" together with ".join(name for name in given if given[name]), "pass one of them")
    if tokenizers[1] is not None and (assistant is None or tokenizers[0] is None):
        raise refusal("assistant_tokenizer", "it needs assistant_model and tokenizer")
    if (kind := config.speculation_type) is not None and (kind != "dflash" or not _is_dflash(assistant)):
        raise refusal(f"speculation_type={kind!r:.60}", 'it must be "dflash", with such a model as assistant_model')
    if assistant is not None:
        drafter = assistant if tokenizers[1] is None else ModelDrafter(assistant, tokenizers=tokenizers)
    if config.use_mtp:
        drafter = "mtp"
    if decoder is None:
        return Decoder(model, drafter, tokenizer=tokenizers[0])
    if not isinstance(decoder, Decoder) or unwrapped(decoder.model) is not model:
        other = "one of another model. If it has quantised weights, call decoder.model.generate"
        got = other if isinstance(decoder, Decoder) else type(decoder).__name__
        raise refusal("decoder", f"it must be a specops.Decoder of this model, got {got}")
    return decoder


def _is_dflash(assistant: Any) -> bool:
    return assistant is not None and str(format_of(module_config(assistant))).startswith("dflash")


def _features_by_row(model: Any, input_ids: Tensor, images: Any) -> list[Tensor] | None:
    """transformers has run the vision tower, and lists the batch's features in the order of their tokens."""
    if images is None:
        return None
    features = token_features(images)
    counts = (input_ids == model.config.image_token_id).sum(1).tolist()
    if sum(counts) != len(features):
        raise refusal(f"images of {len(features)} tokens", f"input_ids have {sum(counts)} image tokens")
    return list(features.split(counts))

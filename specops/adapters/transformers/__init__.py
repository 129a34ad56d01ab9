"""`model.generate(..., custom_generate=specops.generate)`: our loop in the place of transformers' own."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from specops.adapters.transformers._handover import KeepsTokenizers, callers_arguments
from specops.adapters.transformers._processors import read_processors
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
from specops.runtime.vision import token_features

__all__ = ["generate"]


@KeepsTokenizers
def generate(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    *,
    drafter: Any = "auto",
    decoder: Decoder | None = None,
    tokenizer: Any = None,
    assistant_tokenizer: Any = None,
    **model_kwargs: Any,
) -> Any:
    """Pass this to `model.generate` as `custom_generate`. What it cannot honour raises a ValueError that names it.

    `model.generate` then also takes one of:
        drafter: as for `Decoder`.
        decoder: a `Decoder` of this model, such as one with `share=True`.
    """
    from transformers.generation import GenerateDecoderOnlyOutput

    streamer, assistant, synced_gpus = callers_arguments(
        model, model_kwargs, "streamer", "assistant_model", "synced_gpus"
    )
    try:
        check_peft_names(model)
        check_config(model, generation_config)
        encoded = dict(model_kwargs.pop("mm_encoder_outputs", None) or {})
        images = encoded.pop("image", None)
        check_token_types(model, input_ids, model_kwargs)
        check_inputs(input_ids, model_kwargs | encoded | {"synced_gpus": synced_gpus or None})
        padding = padding_of(input_ids, model_kwargs.get("attention_mask"), model_kwargs.get("position_ids"))
        decoder = _choose_decoder(model, drafter, decoder, assistant, (tokenizer, assistant_tokenizer))
        rules = logits_processor, stopping_criteria, generation_config
        with decoder.lock:
            for sequences in _grow(decoder, input_ids, padding, _features_by_row(model, input_ids, images), *rules):
                if streamer is not None:  # transformers has sent it the prompt
                    streamer.put(sequences[:, -1].cpu())
    finally:
        if streamer is not None:  # after an error too, or its reader would wait for ever
            streamer.end()
    return GenerateDecoderOnlyOutput(sequences=sequences) if generation_config.return_dict_in_generate else sequences


def _choose_decoder(model: Any, drafter: Any, decoder: Any, assistant: Any, tokenizers: tuple[Any, Any]) -> Decoder:
    given = {"drafter": drafter != "auto", "decoder": decoder is not None, "assistant_model": assistant is not None}
    if sum(given.values()) > 1:
        raise refusal(" together with ".join(name for name in given if given[name]), "pass one of them")
    if tokenizers[1] is not None and (assistant is None or tokenizers[0] is None):
        raise refusal("assistant_tokenizer", "it needs assistant_model and tokenizer")
    if assistant is not None:
        drafter = ModelDrafter(assistant, tokenizers=None if tokenizers[1] is None else tokenizers)
    if decoder is None:
        return Decoder(model, drafter)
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


def _grow(
    decoder: Decoder, sequences: Tensor, padding: list[int], images: Any, processors: Any, criteria: Any, config: Any
) -> Iterator[Tensor]:
    """The output after each further column.

    Rows advance at their own speeds, but a column is added only when every row has its token. So the criteria get the
    very calls that they would from transformers, and what was decoded past a stop is never seen.
    """
    from transformers import EosTokenCriteria

    (rows, width), vocabulary = sequences.shape, decoder.vocabulary
    ends = [each.eos_token_id.flatten().tolist() for each in criteria if type(each) is EosTokenCriteria]
    stops = {token for tokens in ends for token in tokens if 0 <= token < vocabulary}
    # With no end token, transformers pads nothing: a row that has stopped goes on until all have.
    pads, pad = any(hasattr(each, "eos_token_id") for each in criteria), config._pad_token_tensor
    if pads and pad is None:
        raise refusal("stopping_criteria that have an eos_token_id", "they need a pad_token_id")
    filler = int(pad) if pads else 0

    sampling = read_processors(processors, bool(config.do_sample), width, padding, stops, vocabulary)
    prompts = [row[start:] for row, start in zip(sequences.tolist(), padding, strict=True)]
    count = max(criteria.max_length - width, 1)  # and the processors hold all of the generation config
    runs = decoder.run(requests := decoder.admit(prompts, count, sampling, images=images, use_generation_config=False))

    waiting: list[deque[int]] = [deque() for _ in requests]

    def next_token(row: int) -> int:
        while not waiting[row]:
            request, tokens = next(runs)
            waiting[request.index] += tokens
        return waiting[row].popleft()

    stopped: set[int] = set()
    while len(stopped) < rows:
        column = [filler if pads and row in stopped else next_token(row) for row in range(rows)]
        sequences = torch.cat([sequences, torch.tensor(column, device=sequences.device)[:, None]], 1)
        stopped.update(criteria(sequences, None).nonzero()[:, 0].tolist())
        for row in stopped if pads else ():
            requests[row].room = 0
        yield sequences

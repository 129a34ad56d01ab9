"""Turns a checked call into requests, and runs them until transformers' output is complete."""

import dataclasses
from typing import Any

from torch import Tensor

from specops._checks import for_each_prompt
from specops.adapters.transformers._columns import Columns
from specops.adapters.transformers._processors import ROW_WISE, Reader, stock_name
from specops.adapters.transformers._refusals import refusal
from specops.adapters.transformers._walker import Walker
from specops.decoding import Decoder
from specops.runtime.request import Request
from specops.runtime.sampling import SamplingParams


def decode(
    decoder: Decoder,
    input_ids: Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    *,
    padding: list[int],
    streamer: Any,
    has_limits: bool,
    images: list[Tensor] | None,
    sampling: Any,
    **options: Any,
) -> Any:
    """`has_limits` says that the decoder's admission is the caller's choice. `options` are `Decoder.admit`'s."""
    reader = Reader(input_ids.shape[1], padding, criteria, decoder.vocabulary)
    called, fields = reader.split(processors, keeps_order=sampling is None)
    if config.return_dict_in_generate and config.output_scores:  # `verify` does not give its own
        if sampling is not None or options["grammar"] is not None:
            raise refusal("output_scores with sampling= or grammar=", "ask for output_logits, or for logprobs")
        called, fields = [*processors], {}
    # A drafter foresees the noise only if it knows the temperature, so a request has it even when a processor does.
    applied = [each.temperature for each in called if stock_name(each) == "TemperatureLogitsWarper"]
    is_tempered = bool(applied) and "temperature" not in fields and sampling is None
    temperature = applied[-1] if is_tempered else fields.get("temperature", 1.0)
    fields["temperature"] = temperature if config.do_sample else 0.0

    copies = config.num_return_sequences  # transformers has repeated each row
    prompts = [row[start:] for row, start in zip(input_ids[::copies].tolist(), padding[::copies], strict=True)]
    shared = SamplingParams(**fields, stop_tokens=reader.stops, n=copies)
    own = for_each_prompt("sampling", "SamplingParams", shared if sampling is None else sampling, len(prompts))
    own = [dataclasses.replace(shared, **each.given()) if isinstance(each, SamplingParams) else each for each in own]
    count, images = max(criteria.max_length - reader.width, 1), images and images[::copies]
    # The processors hold all of the generation config.
    requests = decoder.admit(prompts, count, own, images=images, use_generation_config=False, **options)

    in_lockstep = any(stock_name(each) not in ROW_WISE for each in called)
    _check_requests(requests, config, is_batch_fixed=in_lockstep or copies > 1 or streamer is not None)
    sources = [request.result.prompt * copies for request in requests]
    columns = Columns(input_ids[sources], requests, criteria, reader.stops, config, streamer)
    needs_walk = called or columns.scores is not None or columns.logits is not None
    walker = Walker(decoder.model, columns, called, sources, in_lockstep, is_tempered) if needs_walk else None
    # While a row waits to be admitted, no column is complete.
    at_once = in_lockstep or (columns.is_watched and not has_limits)
    for request, tokens in decoder.run(requests, verifier=walker, at_once=at_once):
        if walker is None:
            columns.put(request.index, tokens)
            while columns.is_ready:
                columns.append()
        while columns.unwanted:
            requests[columns.unwanted.pop()].room = 0
    return columns.output() if config.return_dict_in_generate else columns.sequences


def _check_requests(requests: list[Request], config: Any, is_batch_fixed: bool) -> None:
    options = [request.sampling for request in requests]
    if config.do_sample and not any(each.temperature for each in options):
        raise refusal("do_sample=True with a sampling= of temperature 0", "give it one, or pass do_sample=False")
    if is_batch_fixed and any(each.n != config.num_return_sequences for each in options):
        raise refusal("n beside a streamer, your own processors or num_return_sequences", "pass only the last")
    if not config.return_dict_in_generate and any(each.logprobs is not None for each in options):
        raise refusal("logprobs without return_dict_in_generate=True", "they are in that output's generations")

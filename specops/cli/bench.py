"""`specops bench`: whether speculation pays on the user's own prompts."""

import argparse
import heapq
import importlib.util
import itertools
import json
import os
import random
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import specops
from specops import _library
from specops._checks import amount, whole_number
from specops._files import replacing
from specops._messages import note
from specops.cli.drafting import check_drafter_flags, make_drafter
from specops.cli.encoder import Encoder
from specops.cli.options import Options
from specops.cli.prompts import Prompt, read_prompts
from specops.comparison import PLAIN, Comparison, Round, as_json, marked_answer, plot, tables, verdict
from specops.comparison.comparison import prompt_key
from specops.comparison.layout import label
from specops.comparison.report import FORMAT, conclusion
from specops.comparison.speedup import LEAST_ROUNDS
from specops.drafters import load_corpus, retrieval
from specops.runtime.loading import check_model_name, load_model
from specops.runtime.request import Request

MOST_PROMPTS, MOST_BATCH = 1_000_000, 4096
PROGRESS_SECONDS, MOST_NOTES = 3, 5
# What the files that it writes have near their start, so that it replaces no other.
SIGNATURES = {".json": f'"format": "{FORMAT}"', ".png": f"Title\0{FORMAT}", ".svg": f"<title>{FORMAT}</title>"}

Numbered = tuple[int, Prompt]  # with its index in the file, which gives it its seed
Admitted = tuple[Prompt, list[Request]]


@dataclass
class Progress:
    in_file: int
    used: int = 0
    skipped: int = 0
    answers: int = 0
    cut: int = 0  # of the answers, at their length limit
    first: Round | None = None


def run(args: argparse.Namespace) -> int:
    # Plain decoding always takes part, so "none" is a contender only where it drafts from a corpus.
    names = [name for name in dict.fromkeys(args.drafter or ["auto"]) if name != "none" or args.corpus]
    options = Options.of(args)
    _check(args, names)
    prompts, in_file = sample(read_prompts(args.prompts), args.limit)
    check_model_name(args.model, args.device)
    encoder = Encoder(args.model, raw=args.raw, system=args.system, images=args.image, no_split=args.no_split)
    comparison = _comparison(args, names, encoder.tokenizer)
    progress = Progress(in_file)
    try:
        _measure(comparison, _admitted(prompts, options, encoder, comparison.plain, progress), args, progress)
        status = 0
    except KeyboardInterrupt:
        if not progress.first:
            raise
        status = 130  # what was measured is still reported
    if not progress.first:
        raise ValueError("none of the prompts can be decoded")
    settings = _settings(args, progress)
    try:
        if args.show_answer:
            _print_answers(comparison, progress.first)
        print(f"{_heading(settings)}\n\n{tables(comparison)}\n\n{verdict(comparison)}")
    finally:  # also if standard output was closed
        _write_files(comparison, settings, args)
    return status or int(conclusion(comparison)[0] == "texts differ")


def sample(prompts: Iterator[Prompt], most: int) -> tuple[list[Numbered], int]:
    """A random sample, in an order whose every start has each category near its share; and how many there were."""
    rng, counter = random.Random(0), itertools.count()
    chosen = heapq.nsmallest(most, ((rng.random(), next(counter), prompt) for prompt in prompts))
    categories = defaultdict(list)
    for _, index, prompt in chosen:
        categories[prompt.category].append((index, prompt))
    spread = [
        ((rank + rng.random()) / len(members), member)
        for members in categories.values()
        for rank, member in enumerate(members)
    ]
    return [member for _, member in sorted(spread)], next(counter)


def _check(args: argparse.Namespace, names: list[str]) -> None:
    """Whatever can be refused is, before a minute is spent."""
    if not names:
        raise ValueError(f"--drafter none is {PLAIN}, which is always measured: name a drafter to compare with it")
    check_drafter_flags(names, args)
    whole_number("--batch-size", args.batch_size, 1, MOST_BATCH)
    whole_number("--limit", args.limit, 1, MOST_PROMPTS)
    whole_number("--max-new-tokens", args.max_new_tokens, 2, _library.MAX_POSITIONS)
    amount("--seconds", args.seconds)
    if args.json:
        _check_output("--json", args.json, [".json"])
    if args.plot:
        _check_output("--plot", args.plot, [".png", ".svg"])
        if not importlib.util.find_spec("matplotlib"):
            raise ValueError("--plot needs matplotlib: run `pip install matplotlib`")


def _check_output(flag: str, path: Path, suffixes: list[str]) -> None:
    if (suffix := path.suffix.lower()) not in suffixes:
        raise ValueError(f"{flag} must name a {' or '.join(suffixes)} file, got {path}")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"{flag}: {path.parent} is not a folder that can be written to")
    if path.exists():
        with path.open("rb") as file:
            if (start := file.read(1024)) and SIGNATURES[suffix].encode() not in start:
                raise ValueError(f"{flag}: {path} exists, and {FORMAT} did not write it. Name another file")


def _comparison(args: argparse.Namespace, names: list[str], tokenizer: Any) -> Comparison:
    corpus = load_corpus(args.corpus, tokenizer) if args.corpus else None
    model, decoders = load_model(args.model, args.device, weights=args.weights), {}
    options: dict[str, Any] = {"share": True, "tokenizer": tokenizer, "max_batch": MOST_BATCH}
    for name in names:
        drafter = make_drafter(name, args, model, tokenizer)
        title, drafter = (f"{name} + corpus", retrieval(corpus, drafter)) if corpus else (name, drafter)
        decoders[title] = specops.Decoder(model, drafter, **options)
    return Comparison(model, decoders, **options)


def _admitted(
    prompts: list[Numbered], options: Options, encoder: Encoder, decoder: specops.Decoder, progress: Progress
) -> Iterator[Admitted]:
    """Each prompt once, with the requests of its samples."""
    seen = set[Hashable]()
    for index, prompt in prompts:
        try:
            encoded, own = encoder.encode(prompt), options.for_prompt(prompt, index)
            images = [encoder.features(encoded, decoder)]
            requests = own.admit(decoder, prompt, encoded.tokens, encoder.limit, images=images)
        except ValueError as error:
            progress.skipped += 1
            if progress.skipped <= MOST_NOTES:
                note(f"specops: skipped {error}")
            continue
        if (key := prompt_key(requests[0])) not in seen:
            seen.add(key)
            yield prompt, requests


def _measure(
    comparison: Comparison, admitted: Iterator[Admitted], args: argparse.Namespace, progress: Progress
) -> None:
    note(f"specops: warming up, and then measuring for about {args.seconds:g} s")
    began = shown = time.perf_counter()
    while batch := [*itertools.islice(admitted, args.batch_size)]:
        if progress.first and len(batch) < args.batch_size:  # it is not the batch size that was asked about
            return
        latest = _add_round(comparison, batch)
        progress.used += len(batch)
        progress.answers += len(latest.results[PLAIN])
        progress.cut += sum(result.finish_reason == "length" for result in latest.results[PLAIN])
        progress.first = progress.first or latest
        if (now := time.perf_counter()) - began >= args.seconds and len(comparison.rounds) >= LEAST_ROUNDS:
            if conclusion(comparison)[0] == "cannot tell":
                note("specops: time is up. More --seconds would give more rounds, and narrower intervals")
            return
        if now - shown >= PROGRESS_SECONDS:
            gains = ", ".join(f"{label(name)} {comparison.speedup(name)}" for name in comparison.others)
            note(f"[{now - began:.0f} s, {progress.used:,} of {progress.in_file:,} prompts] {gains}")
            shown = now


def _add_round(comparison: Comparison, batch: list[Admitted]) -> Round:
    prompts, requests = zip(*((prompt, request) for prompt, own in batch for request in own), strict=True)
    latest = comparison.add_round(requests, [prompt.category for prompt in prompts])
    for name, differences in latest.differences.items():
        for prompt, found in zip(prompts, differences, strict=True):
            if found and found.kind == "different":
                note(f"specops: {prompt.place}: with {name}, new token {found.position + 1} is not that of {PLAIN}")
    return latest


def _settings(args: argparse.Namespace, progress: Progress) -> dict[str, Any]:
    cpu = f"CPU with {_library.active_isa()}, threads: {torch.get_num_threads()}"
    flags = ("model", "weights", "device", "max_new_tokens", "temperature", "top_k", "top_p", "min_p", "seed")
    return {name: getattr(args, name) for name in flags} | {
        "batch_size": min(args.batch_size, progress.used),
        "prompts_in_file": progress.in_file,
        "prompts": progress.used,
        "skipped": progress.skipped,
        "answers": progress.answers,
        "answers_cut": progress.cut,
        "hardware": torch.cuda.get_device_name() if args.device == "cuda" else cpu,
        "specops": specops.__version__,
        "torch": str(torch.__version__),
    }


def _heading(settings: dict[str, Any]) -> str:
    text = "{model}; {hardware}; batch {batch_size}\n{prompts:,} of {prompts_in_file:,} prompts, {skipped:,} skipped. "
    text += "{answers_cut:,} of {answers:,} answers were cut at their length limit."
    rounded = f" at {settings['weights']}" if settings["weights"] else ""
    return text.format_map(settings | {"model": label(settings["model"]) + rounded})


def _print_answers(comparison: Comparison, first: Round) -> None:
    colour, width = sys.stdout.isatty() and not os.environ.get("NO_COLOR"), shutil.get_terminal_size().columns
    for name in comparison.others:
        answer = marked_answer(first.results[name][0], comparison.plain.tokenizer, width, colour)
        print(f"The first answer, with {label(name)}\n{answer}\n")


def _write_files(comparison: Comparison, settings: dict[str, Any], args: argparse.Namespace) -> None:
    if args.json:
        with replacing(args.json) as file:
            file.write(json.dumps(as_json(comparison, **settings), indent=1).encode() + b"\n")
    if args.plot:
        with replacing(args.plot) as file:
            plot(comparison).savefig(file, format=args.plot.suffix[1:].lower(), metadata={"Title": FORMAT})

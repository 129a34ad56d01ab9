"""`specops vocab`: ranks a tokenizer's tokens by how often they occur."""

import argparse
import errno
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import specops
from specops._library import MAX_POSITIONS
from specops.cli.corpus import FIELDS, read_corpus
from specops.cli.display import inert, note
from specops.cli.models import encode, load_model, load_tokenizer
from specops.cli.prompts import read_prompts
from specops.decoding.request import Sampling, whole_number
from specops.vocab.ranking import Ranking, id_count, read_fields

PIECES_AT_ONCE = 64
PROMPTS_AT_ONCE = 16


def add_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("files", nargs="*", type=Path, metavar="FILE", help="text, JSON Lines or a JSON list; it may be gzipped")
    add("--model", required=True, metavar="NAME_OR_FOLDER", help="whose tokenizer to use; --prompts also runs it")
    add("--output", required=True, type=Path, metavar="FILE", help="the ranking, as JSON")
    add("--size", type=int, metavar="N", help="the subset to use unless another is asked for; default: a quarter")
    add("--field", action="append", metavar="NAME", help=f"a JSON field to count; default: {', '.join(FIELDS)}")
    add("--prompts", type=Path, metavar="FILE", help="also count the model's own answers to these")
    add("--max-new-tokens", type=int, default=256, metavar="N", help="of each answer; default: 256")
    add("--temperature", type=float, default=0.8, metavar="T", help="of the answers; default: 0.8")
    add("--device", default="cpu", choices=["cpu", "cuda"], help="default: cpu")


def rank_tokens(args: argparse.Namespace) -> None:
    # Counting may take hours, so whatever can be refused is refused first.
    if not args.files and not args.prompts:
        raise ValueError("there is nothing to count: name some files, or pass --prompts")
    Sampling(args.temperature, 0, 1, 0)
    whole_number("--max-new-tokens", args.max_new_tokens, 1, MAX_POSITIONS)
    _check_output(args.output)
    total_bytes = sum(map(_size_of, args.files))
    prompts = read_prompts(args.prompts) if args.prompts else []
    tokenizer = load_tokenizer(args.model)
    counts = torch.zeros(id_count(tokenizer), dtype=torch.int64)
    Ranking.of(counts, tokenizer, args.size)
    answers = _answers(args, tokenizer, prompts) if prompts else ()

    for runs in itertools.chain(_encoded(args.files, args.field, tokenizer, total_bytes), answers):
        _count(runs, counts)
    if not counts.any():
        raise ValueError("the files hold no text")
    ranking = Ranking.of(counts, tokenizer, args.size)
    ranking.save(args.output)
    _report(ranking, args.output)


def _check_output(path: Path) -> None:
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"--output: {path.parent} is not a folder that can be written to")
    if path.exists():
        try:
            if not path.is_file() or path.stat().st_size:
                read_fields(path)
        except (ValueError, OSError):
            raise ValueError(f"--output: {path} exists and is not a ranking, so it is not replaced") from None


def _size_of(path: Path) -> int:
    if path.is_dir():
        raise ValueError(f"{path} is a folder: name the files in it, as in {path / '*.txt'}")
    if path.exists() and not os.access(path, os.R_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    return path.stat().st_size


def _progress(total: int, **options: Any) -> Any:
    from tqdm import tqdm

    return tqdm(total=total or None, disable=None, leave=False, **options)  # only on a terminal


def _encoded(paths: Sequence[Path], fields: list[str] | None, tokenizer: Any, total: int) -> Iterator[list[list[int]]]:
    with _progress(total, desc="counting", unit="B", unit_scale=True) as bar:
        for path in paths:
            with path.open("rb") as file:
                pieces, done = read_corpus(file, path, fields), 0
                while batch := list(itertools.islice(pieces, PIECES_AT_ONCE)):
                    yield tokenizer(batch, add_special_tokens=False, verbose=False)["input_ids"]
                    now = file.tell() if file.seekable() else done + sum(map(len, batch))
                    bar.update(now - done)
                    done = now


def _answers(args: argparse.Namespace, tokenizer: Any, prompts: list[str]) -> Iterator[list[list[int]]]:
    """Checks every prompt now, and decodes later."""
    decoder, streams = specops.Decoder(load_model(args.model, args.device), None), []
    for first in range(0, len(prompts), PROMPTS_AT_ONCE):
        batch = [encode(tokenizer, prompt) for prompt in prompts[first : first + PROMPTS_AT_ONCE]]
        seeds = range(first, first + len(batch))
        try:
            streams.append(decoder.stream(batch, args.max_new_tokens, temperature=args.temperature, seed=seeds))
        except ValueError as error:
            raise ValueError(f"among prompts {first + 1} to {first + len(batch)}: {error}") from None

    def decode() -> Iterator[list[list[int]]]:
        with _progress(len(prompts) * args.max_new_tokens, desc="answering", unit=" tokens") as bar:
            for number, stream in enumerate(streams):
                bar.update(number * PROMPTS_AT_ONCE * args.max_new_tokens - bar.n)
                for _, run in stream:
                    bar.update(len(run))
                    yield [run]

    return decode()


def _count(runs: Iterable[list[int]], counts: Tensor) -> None:
    tokens = torch.tensor(list(itertools.chain.from_iterable(runs)), dtype=torch.int64)
    tokens = tokens[tokens < len(counts)]  # a model may emit an id that only pads its head
    counts.index_add_(0, tokens, torch.ones_like(tokens))


def _report(ranking: Ranking, path: Path) -> None:
    everything, seen = len(ranking.tokens), sum(map(bool, ranking.counts))
    print(inert(f"{sum(ranking.counts):,} tokens counted, {seen:,} different ones of {everything:,}. Wrote {path}"))
    print(f"{'size':>9}  coverage")
    sizes = {2**power for power in range(8, everything.bit_length()) if 2**power >= ranking.special}
    for size in sorted({*sizes, ranking.size, everything}):
        print(f"{size:>9,}  {ranking.coverage(size):>8.2%}" + "  (the file's size)" * (size == ranking.size))
    if seen < ranking.size:
        note(
            "specops: the text has fewer different tokens than that size, so new text will be covered less: count more"
        )

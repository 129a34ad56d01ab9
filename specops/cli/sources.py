"""The text that `specops vocab` and `specops corpus` take in: files, and a model's own answers."""

import argparse
import collections
import dataclasses
import errno
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import specops
from specops._checks import whole_number
from specops._library import MAX_POSITIONS
from specops.cli.corpus import open_corpus, read_corpus
from specops.cli.encoder import Encoder
from specops.cli.prompts import read_prompts
from specops.cli.records import STANDARD_INPUT
from specops.runtime.loading import load_model, load_tokenizer
from specops.runtime.sampling import SamplingParams

PIECES_AT_ONCE = 64
PROMPTS_AT_ONCE = 16

Batches = Iterator[list[list[int]]]  # of documents


class Sources:
    """Reading may take hours, so whatever can be refused is refused first."""

    def __init__(self, args: argparse.Namespace, verb: str) -> None:
        if not args.files and not args.prompts:
            raise ValueError(f"there is nothing to {verb}: name some files, or pass --prompts")
        SamplingParams(args.temperature)
        whole_number("--max-new-tokens", args.max_new_tokens, 1, MAX_POSITIONS)
        if [*args.files, args.prompts].count(STANDARD_INPUT) > 1:
            raise ValueError("standard input (-) can be read only once")
        self.args, self.total_bytes = args, sum(map(_size_of, args.files))
        self.prompts: list[list[int]] = []
        if args.prompts:
            prompts = [*read_prompts(args.prompts)]
            encoder = Encoder(args.model)
            self.prompts = [encoder.encode(dataclasses.replace(prompt, images=())).tokens for prompt in prompts]
        self.tokenizer = load_tokenizer(args.model)

    def batches(self, doing: str) -> Batches:
        answers = _answers(self.args, self.prompts) if self.prompts else ()
        texts = _encoded(self.args.files, self.args.field, self.tokenizer, self.total_bytes, doing)
        is_empty = True
        for batch in itertools.chain(texts, answers):
            is_empty = is_empty and not any(batch)
            yield batch
        if is_empty:
            raise ValueError("the files hold no text")


def check_output(path: Path, kind: str, read: Callable[[Path], object]) -> None:
    """It may only replace a file that `read` takes."""
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"--output: {path.parent} is not a folder that can be written to")
    if path.exists():
        try:
            is_ours = path.is_file() and (not path.stat().st_size or read(path))
        except (ValueError, OSError):
            is_ours = False
        if not is_ours:
            raise ValueError(f"--output: {path} exists and is not a {kind}, so it is not replaced")


def _size_of(path: Path) -> int:
    if path == STANDARD_INPUT:
        return 0
    if path.is_dir():
        raise ValueError(f"{path} is a folder: name the files in it, as in {path / '*.txt'}")
    if path.exists() and not os.access(path, os.R_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    return path.stat().st_size


def _progress(total: int, **options: Any) -> Any:
    from tqdm import tqdm

    return tqdm(total=total or None, disable=None, leave=False, **options)  # only on a terminal


def _encoded(paths: Sequence[Path], fields: list[str] | None, tokenizer: Any, total: int, doing: str) -> Batches:
    with _progress(total, desc=doing, unit="B", unit_scale=True) as bar:
        for path in paths:
            with open_corpus(path, fields) as reader:
                file, pieces, done = reader.file, read_corpus(reader), 0
                while batch := list(itertools.islice(pieces, PIECES_AT_ONCE)):
                    yield tokenizer(batch, add_special_tokens=False, verbose=False)["input_ids"]
                    now = file.tell() if file.seekable() else done + sum(map(len, batch))
                    bar.update(now - done)
                    done = now


def _answers(args: argparse.Namespace, prompts: list[list[int]]) -> Batches:
    """Checks every prompt now, and decodes later."""
    decoder, streams = specops.Decoder(load_model(args.model, args.device), None), []
    for first in range(0, len(prompts), PROMPTS_AT_ONCE):
        batch = prompts[first : first + PROMPTS_AT_ONCE]
        seeds = range(first, first + len(batch))
        try:
            streams.append(decoder.stream(batch, args.max_new_tokens, temperature=args.temperature, seed=seeds))
        except ValueError as error:
            raise ValueError(f"among prompts {first + 1} to {first + len(batch)}: {error}") from None

    def decode() -> Batches:
        with _progress(len(prompts) * args.max_new_tokens, desc="answering", unit=" tokens") as bar:
            for number, stream in enumerate(streams):
                bar.update(number * PROMPTS_AT_ONCE * args.max_new_tokens - bar.n)
                answers: dict[int, list[int]] = collections.defaultdict(list)
                for index, run in stream:
                    bar.update(len(run))
                    answers[index] += run
                yield list(answers.values())

    return decode()

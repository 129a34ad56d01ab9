"""The text that `specops vocab` and `specops corpus` take in: files, and a model's own answers."""

import argparse
import collections
import contextlib
import dataclasses
import errno
import itertools
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import specops
from specops._checks import whole_number
from specops._library import MAX_POSITIONS
from specops.cli.corpus import open_corpus, read_corpus
from specops.cli.encoder import Encoder
from specops.cli.prompts import read_prompts
from specops.cli.records import STANDARD_INPUT
from specops.runtime.chat import ChatTokenizer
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
        if [*args.files, args.prompts].count(STANDARD_INPUT) > 1:
            raise ValueError("standard input (-) can be read only once")
        SamplingParams(args.temperature)
        whole_number("--max-new-tokens", args.max_new_tokens, 1, MAX_POSITIONS)
        self.args, self.total_bytes = args, sum(map(_size_of, args.files))
        if args.prompts:
            _size_of(args.prompts)
        self.tokenizer = load_tokenizer(args.model)

    def batches(self, doing: str) -> Batches:
        with _spool(self.args.output) as spool:
            answers = self._answers(spool) if self.args.prompts else ()
            is_empty = True
            for batch in itertools.chain(self._texts(doing), answers):
                is_empty = is_empty and not any(batch)
                yield batch
        if is_empty:
            raise ValueError("the files hold no text")

    def _texts(self, doing: str) -> Batches:
        chat = ChatTokenizer(self.tokenizer)
        with _progress(self.total_bytes, desc=doing, unit="B", unit_scale=True) as bar:
            for path in self.args.files:
                with open_corpus(path, self.args.field) as reader:
                    pieces, done = read_corpus(reader), 0
                    while batch := list(itertools.islice(pieces, PIECES_AT_ONCE)):
                        encoded = self.tokenizer(batch, add_special_tokens=False, verbose=False)["input_ids"]
                        yield [
                            tokens
                            if self.args.raw or chat.control_ids.isdisjoint(tokens)
                            else chat.encode(chat.escape(text), add_special_tokens=False)
                            for text, tokens in zip(batch, encoded, strict=True)
                        ]
                        now = reader.file.tell() if reader.file.seekable() else done + sum(map(len, batch))
                        bar.update(now - done)
                        done = now

    def _answers(self, spool: IO[str]) -> Batches:
        """Checks every prompt now, and decodes later."""
        args, count = self.args, 0
        encoder = Encoder(args.model, raw=args.raw, room=args.max_new_tokens)
        prompts = (dataclasses.replace(prompt, images=()) for prompt in read_prompts(args.prompts))
        for prompt in encoder.accepted(prompts, args.skip_refused):
            print(json.dumps(encoder.encode(prompt).tokens), file=spool)
            count += 1
        spool.seek(0)
        return _decoded(specops.Decoder(load_model(args.model, args.device), None), map(json.loads, spool), count, args)


def check_output(path: Path) -> None:
    folder = Path(os.path.realpath(path)).parent
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"--output: {folder} is not a folder that can be written to")


@contextlib.contextmanager
def _spool(output: Path) -> Iterator[IO[str]]:
    """For the prompts' tokens, as a pipe cannot be read twice. It lies beside the output, whose disk it fills."""
    try:
        with tempfile.TemporaryFile("w+", dir=output.resolve().parent) as file:
            yield file
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and not error.filename:
            raise OSError(error.errno, error.strerror, str(output)) from None
        raise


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


def _decoded(decoder: Any, prompts: Iterator[list[int]], count: int, args: argparse.Namespace) -> Batches:
    with _progress(count * args.max_new_tokens, desc="answering", unit=" tokens") as bar:
        for first in range(0, count, PROMPTS_AT_ONCE):
            bar.update(first * args.max_new_tokens - bar.n)
            batch = [*itertools.islice(prompts, PROMPTS_AT_ONCE)]
            seeds = range(first, first + len(batch))
            answers: dict[int, list[int]] = collections.defaultdict(list)
            for index, run in decoder.stream(batch, args.max_new_tokens, temperature=args.temperature, seed=seeds):
                bar.update(len(run))
                answers[index] += run
            yield list(answers.values())

"""Decodes a stream of prompts in a running batch, and hands on their answers in order."""

import argparse
import collections
import contextlib
import io
import itertools
import os
import select
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specops._messages import note
from specops.cli.answer_file import AnswerFile
from specops.cli.answers import Answer, Output
from specops.cli.encoder import Encoder
from specops.cli.fingerprints import Fingerprints
from specops.cli.options import Options
from specops.cli.prompts import Prompt, read_prompts
from specops.cli.records import STANDARD_INPUT
from specops.cli.screen import Screen
from specops.runtime.request import Request

BATCHES_AHEAD = 32  # of samples that may wait behind a slow answer. A kill loses them, so they are decoded again
COUNTING_SECONDS = 3.0
SAMPLING_OPTIONS = {"top_k", "top_p", "min_p", "seed", "n"}


@contextlib.contextmanager
def open_job(args: argparse.Namespace, options: Options, encoder: Encoder) -> Iterator["Job"]:
    """Refuses what it can before any weights are read. `args` has the prompts and the output."""
    if args.logprobs is not None and not args.output:
        raise ValueError("--logprobs needs --output, which may be - for standard output")
    if args.prompts:
        total, prompts = _count(args.prompts), read_prompts(args.prompts, keep_faults=True)
    else:
        total, prompts = 1, iter([Prompt.of(args.prompt)])
        if os.path.isfile(args.prompt):
            note(f"specops: {args.prompt} is taken as the prompt itself. To read that file, pass --prompts")
    first = next(prompts)
    if total == 1:
        options.for_prompt(first, 0)
        encoder.check(first)
    output: Output
    if args.output:
        fingerprints = Fingerprints(encoder, options, getattr(args, "weights", None))  # a pipeline has none
        output = AnswerFile(args.output, args.prompts, fingerprints, encoder.tokenizer, total)
    else:
        output = Screen(encoder.tokenizer, total, is_file=bool(args.prompts))
    with contextlib.closing(output):
        yield Job(itertools.chain([first], prompts), options, encoder, output, args.prompts == STANDARD_INPUT)
    output.summarize()


def _count(path: Path) -> int | None:
    """Unless the file can be read only once, or is too long to wait for. This also finds a damaged file early."""
    if path == STANDARD_INPUT or not path.is_file():
        return None
    count, deadline = 0, time.monotonic() + COUNTING_SECONDS
    with contextlib.redirect_stderr(io.StringIO()):  # the second reading gives the same notes
        for _ in read_prompts(path, keep_faults=True):
            count += 1
            if time.monotonic() > deadline:
                return None
    return count


class Job:
    """A prompt that is refused, or whose logits are unusable, gets an error for its answer, and the rest go on."""

    def __init__(
        self, prompts: Iterator[Prompt], options: Options, encoder: Encoder, output: Output, is_piped: bool
    ) -> None:
        self._is_piped = is_piped
        self.options, self.encoder, self.output = options, encoder, output
        self._prompts = enumerate(prompts)
        output.resume(self._prompts)
        self._ahead: list[tuple[int, Prompt]] = []
        self._unwritten = collections.deque[Answer]()
        self._unwritten_samples = 0
        self._running: dict[int, tuple[Request, Answer, str]] = {}  # by the request's index, with its prompt's place
        self._unreadable: Exception | None = None
        self._warned_of_greedy = False

    @property
    def status(self) -> int:
        return int(self.output.failures > 0)

    def upcoming(self, count: int) -> list[Prompt]:
        """The first prompts that have no answer yet, up to `count` of them."""
        self._ahead += itertools.islice(self._prompts, max(count - len(self._ahead), 0))
        return [prompt for _, prompt in self._ahead[:count]]

    def run(self, engine: Any, batch_size: int) -> None:
        """`engine` is a `Decoder` that runs `batch_size` requests at once, or a pipeline's `Front`."""
        # What is wrong with the flags, or with the model's generation config, is no prompt's fault.
        self.options.admit(engine, Prompt("the options", []), [0], 2)
        source = self._requests(engine, batch_size)
        self.output.begin()
        while True:
            interrupted = [request for request, _, _ in self._running.values()]
            try:
                for request, _ in engine.run(itertools.chain(interrupted, source)):
                    if not request.room:
                        self._end(request)
                    self._deliver()
                break
            except FloatingPointError:  # it ends the run, but the other requests can go on in a new one
                if not self._end_failed():
                    raise
                self._deliver()
        if self._unreadable:
            raise self._unreadable

    def _requests(self, engine: Any, batch_size: int) -> Iterator[Request | None]:
        """None while too many answers wait behind an unfinished one, or the next prompt has not come yet."""
        first_index = 0
        for index, prompt in self._readable():
            answer, requests = Answer(index, self.output.label(index, prompt)), []
            try:
                requests = self._admit(engine, index, prompt, first_index)
                answer.longest_stop = max(map(len, requests[0].sampling.stop_strings or [""]))
            except ValueError as error:
                answer.error = str(error)
            answer.samples, first_index = [request.result for request in requests], first_index + len(requests)
            while self._running and self._unwritten_samples >= BATCHES_AHEAD * batch_size:
                yield None
            self._unwritten.append(answer)
            self._unwritten_samples += len(requests) or 1
            self._deliver()
            for request in requests:
                self._running[request.index] = request, answer, prompt.place
                yield request
            while self._running and self._is_piped and not select.select([sys.stdin], [], [], 0)[0]:
                yield None

    def _readable(self) -> Iterator[tuple[int, Prompt]]:
        """Where a file is damaged, all that come before are answered first."""
        try:
            yield from itertools.chain(self._ahead, self._prompts)
        except (ValueError, OSError) as error:
            self._unreadable = error

    def _admit(self, engine: Any, index: int, prompt: Prompt, first_index: int) -> list[Request]:
        if prompt.fault:
            raise ValueError(f"{prompt.place}: {prompt.fault}")
        options = self.options.for_prompt(prompt, index)
        # OpenAI's default temperature is 1, so such a record expects to be sampled.
        asks_to_sample = "temperature" not in prompt.options and prompt.options.keys() & SAMPLING_OPTIONS
        if asks_to_sample and options.lacks_temperature and not self._warned_of_greedy:
            self._warned_of_greedy = True
            note(f"specops: {prompt.place} has no temperature, so decoding is greedy. To sample, pass --temperature")
        if options.sampling.logprobs is not None and not self.output.takes_logprobs:
            raise ValueError(f"{prompt.place}: its logprobs need --output")
        if prompt.options.get("tools") and "tools" not in str(self.encoder.chat.templated.chat_template):
            raise ValueError(f"{prompt.place}: its tools cannot be honoured: the model's chat template takes none")
        encoded = self.encoder.encode(prompt)
        if encoded.image_inputs is not None and not hasattr(engine, "embed_images"):
            raise ValueError(f"{prompt.place}: a pipeline takes no images")
        features = self.encoder.features(encoded, engine)
        images = None if features is None else [features]
        return options.admit(engine, prompt, encoded.tokens, self.encoder.limit, images=images, first_index=first_index)

    def _end(self, request: Request) -> None:
        _, answer, _ = self._running.pop(request.index)
        answer.stats[request.result.sample] = request.result.stats
        request.result.history.clear()

    def _end_failed(self) -> bool:
        """Ends all that the failed pass has ended, and says whether any was at fault."""
        ended = [entry for entry in self._running.values() if not entry[0].room]
        for request, answer, place in ended:
            if request.result.finish_reason is None:
                usable = "finite" if request.grammar is None else "finite that the schema allows"
                count = len(request.result.tokens)
                answer.error = f"{place}: the model's logits hold a NaN, or nothing {usable}, after {count} new tokens"
            self._end(request)
        return any(request.result.finish_reason is None for request, _, _ in ended)

    def _deliver(self) -> None:
        while self._unwritten:
            self.output.show(answer := self._unwritten[0])
            if not answer.is_complete:
                return
            self.output.write(self._unwritten.popleft())
            self._unwritten_samples -= len(answer.samples) or 1

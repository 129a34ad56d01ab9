"""The file of `--output`: a line of JSON for each prompt. It is all that is needed to resume a job."""

import fcntl
import functools
import json
import math
import os
import stat
import sys
import time
from pathlib import Path
from typing import Any

from specops._messages import note
from specops.cli.answers import Answer, Numbered, Output
from specops.cli.fingerprints import Fingerprints
from specops.cli.prompts import Prompt
from specops.runtime.result import Generation
from specops.runtime.stats import Stats
from specops.runtime.text import decode

VERSION = 1
START = f'{{"version": {VERSION}, "fingerprint": "'.encode()  # of every line
LEAST_LOGPROB = -9999.0  # JSON has no -Infinity, and this is what OpenAI's API gives
ERRORS_SHOWN = 10
LOG_SECONDS = 30  # between updates of the progress bar, where it goes to a file


class AnswerFile(Output):
    """Lines are only ever added, in order. A pipe, a terminal or `-` is written to, and not resumed."""

    def __init__(
        self, path: Path, source: Path | None, fingerprints: Fingerprints, tokenizer: Any, total: int | None
    ) -> None:
        if path.suffix.lower() in (".gz", ".csv", ".tsv"):
            raise ValueError(f"--output is plain JSON Lines, so name it .jsonl, and not {path.suffix}")
        if source and path.is_file() and source.exists() and path.samefile(source):
            raise ValueError(f"{path} holds the prompts, so it cannot be the output")
        self.path, self.fingerprints, self.total = path, fingerprints, total
        self.token_text = functools.cache(lambda token: decode(tokenizer, [token], special=True))
        self.kept = self.written = 0  # records: those of earlier runs, and all
        self.tokens, self.cut, self.stats, self.began = 0, 0, Stats(), 0.0  # of this run
        self.bar: Any = None
        is_standard = path == Path("-")
        self.name = "standard output" if is_standard else str(path)
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        self.descriptor = os.dup(sys.stdout.fileno()) if is_standard else os.open(path, flags, 0o666)
        self.is_file = not is_standard and stat.S_ISREG(os.fstat(self.descriptor).st_mode)
        self.size = 0  # of its whole lines

    def resume(self, prompts: Numbered) -> None:
        """Nothing is changed until every line has proved to be this job's."""
        if not self.is_file:
            return
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"{self.path} is being written by another run") from None
        own_start = START + f"{self.fingerprints.model}-{self.fingerprints.options}-".encode()
        lacks_newline = False
        with self.path.open("rb") as file:
            while start := file.readline(len(START)):  # another program's line may be of any length
                if not START.startswith(start.rstrip(b"\0")):
                    raise self._refusal("is not from this release of `specops generate`, or an earlier one")
                line = (start + file.readline()).rstrip(b"\0")  # which a power cut can leave
                try:
                    record = json.loads(line)
                    model, options, _ = record["fingerprint"].split("-")
                    has_failed = record["error"] is not None
                except (ValueError, KeyError, RecursionError):
                    if (
                        line.endswith(b"\n")
                        or not (line or self.kept)
                        or not own_start.startswith(line[: len(own_start)])
                    ):
                        raise self._refusal("is damaged") from None
                    os.ftruncate(self.descriptor, self.size)  # a kill cut it short
                    break
                if model != self.fingerprints.model:
                    raise self._refusal("came from another model")
                if options != self.fingerprints.options:
                    raise self._refusal("was made with other flags")
                index, prompt = next(prompts, (None, None))
                if not prompt:
                    raise self._refusal("is past the last of these prompts")
                if (record["fingerprint"], record.get("index")) != (self.fingerprints.of(prompt), index):
                    raise self._refusal(f"answers another prompt than {prompt.place}")
                self.kept, self.failures, self.size = self.kept + 1, self.failures + has_failed, self.size + len(line)
                lacks_newline = not line.endswith(b"\n")
        if lacks_newline:
            os.ftruncate(self.descriptor, self.size)
            self._append(b"\n")
        if self.kept:
            note(f"[{self.path} has {self.kept:,} records already]")
        self.written = self.kept

    def label(self, index: int, prompt: Prompt) -> dict[str, object]:
        name = json.loads(json.dumps(index if prompt.id is None else prompt.id), parse_constant=str)  # NaN is not JSON
        return {"version": VERSION, "fingerprint": self.fingerprints.of(prompt), "index": index, "id": name}

    def begin(self) -> None:
        from tqdm import tqdm

        self.began, seconds = time.perf_counter(), 0.1 if sys.stderr.isatty() else LOG_SECONDS
        self.bar = tqdm(
            total=self.total, initial=self.kept, unit=" prompts", smoothing=0, miniters=0,
            mininterval=seconds, maxinterval=seconds, disable=os.isatty(self.descriptor),
        )  # fmt: skip

    def show(self, answer: Answer) -> None:
        self.bar.update(0)  # its clock runs on while a long answer is awaited

    def write(self, answer: Answer) -> None:
        self._append(json.dumps(self._record(answer), allow_nan=False).encode() + b"\n")
        self.written += 1
        self.bar.update()
        self.stats += sum(answer.stats.values(), Stats())
        self.tokens += sum(len(sample.tokens) for sample in answer.samples)
        self.cut += not answer.error and any(sample.finish_reason == "length" for sample in answer.samples)
        if answer.error:
            self.failures += 1
            if self.failures <= ERRORS_SHOWN:
                with self.bar.external_write_mode(sys.stderr):
                    note(f"specops: {answer.error}")

    def summarize(self) -> None:
        if self.written > self.kept:
            rate = self.tokens / (seconds := time.perf_counter() - self.began)
            steps = f", {self.stats.tokens_per_step:.2f} tokens a step" if self.stats.steps else ""
            note(
                f"[wrote {self.written - self.kept:,} records to {self.name}, {self.cut:,} of them cut off by length: "
                f"{self.tokens:,} tokens in {seconds:.1f} seconds, {rate:.1f} tokens a second{steps}]"
            )
        if self.failures:
            note(f'specops: {self.failures:,} of {self.written:,} prompts failed: their records have an "error"')

    def close(self) -> None:
        try:
            if self.bar is not None:
                self.bar.close()
            if self.is_file:
                os.fsync(self.descriptor)
        finally:
            os.close(self.descriptor)

    def _refusal(self, fault: str) -> ValueError:
        return ValueError(f"{self.path}, line {self.kept + 1} {fault}. It is left as it is: name another --output")

    def _append(self, line: bytes) -> None:
        done = 0
        try:
            while done < len(line):
                done += os.write(self.descriptor, line[done:])
        except OSError as error:
            if self.is_file:
                os.ftruncate(self.descriptor, self.size)
            raise OSError(error.errno, error.strerror, self.name) from None
        self.size += len(line)

    def _record(self, answer: Answer) -> dict[str, Any]:
        results = [] if answer.error else answer.samples
        samples = [*map(self._sample, results)]
        return {
            **answer.label,
            **(samples[0] if samples else self._sample(Generation())),
            "completion_tokens": sum(len(result.tokens) for result in results),
            "prompt_tokens": results[0].prompt_tokens if results else 0,
            "error": answer.error,
            **({"samples": samples} if len(samples) > 1 else {}),
        }

    def _sample(self, result: Generation) -> dict[str, Any]:
        sample: dict[str, Any] = {name: getattr(result, name) for name in ("text", "finish_reason", "stop_reason")}
        sample["completion_tokens"] = len(result.tokens)
        if result.logprobs is not None and result.top_logprobs is not None:
            sample["logprobs"] = [
                self._token(token, logprob) | {"top_logprobs": [self._token(*pair) for pair in top.items()]}
                for token, logprob, top in zip(result.tokens, result.logprobs, result.top_logprobs, strict=True)
            ]
        return sample

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        value = None if math.isnan(logprob) else max(logprob, LEAST_LOGPROB)
        return {"token": self.token_text(token), "token_id": token, "logprob": value}

"""Without `--output`: each answer's text goes to standard output as it comes, and all else to standard error."""

import textwrap
from typing import Any

from specops._messages import inert, note
from specops.cli.answers import Answer, Output
from specops.cli.display import Printer
from specops.cli.prompts import Prompt
from specops.runtime.stats import Stats

WIDTH = 100  # of a prompt or an id in a heading


class Screen(Output):
    takes_logprobs = False

    def __init__(self, tokenizer: Any, total: int | None, is_file: bool) -> None:
        self.tokenizer, self.total, self.is_file = tokenizer, total, is_file
        self.written, self.stats = 0, Stats()
        self.sample = 0  # of the answer that is being shown
        self.printer: Printer | None = None

    def label(self, index: int, prompt: Prompt) -> dict[str, object]:
        text = "" if prompt.fault else textwrap.shorten(prompt.text[: 10 * WIDTH], WIDTH, placeholder=" ...")
        return {"text": text, "id": None if prompt.id is None else " ".join(str(prompt.id)[:WIDTH].split())}

    def show(self, answer: Answer) -> None:
        for result in answer.samples[self.sample :]:
            if not self.printer:
                self._print_heading(answer)
                self.printer = Printer(self.tokenizer, held=max(answer.longest_stop - 1, 0))
            if result.finish_reason is None:  # or its tokens may end in a stop string
                self.printer(result.tokens)
            if self.sample not in answer.stats:
                return
            self.printer.end(result.text)
            note(f"[{len(result.tokens)} tokens: {answer.stats[self.sample]}]")
            self.printer, self.sample = None, self.sample + 1

    def write(self, answer: Answer) -> None:
        self.written, self.sample = self.written + 1, 0
        self.stats += sum(answer.stats.values(), Stats())
        if answer.error:
            self.failures += 1
            note(f"specops: {answer.error}")

    def summarize(self) -> None:
        if self.written > 1:
            note(f"[all {self.written} prompts: {self.stats}]")
            if self.failures:
                note(f"specops: {self.failures:,} of {self.written:,} prompts failed")

    def close(self) -> None:
        if self.printer:
            self.printer.end("")  # so that an error has a line of its own

    def _print_heading(self, answer: Answer) -> None:
        number, name = answer.index + 1, answer.label["id"]
        if self.is_file and not self.sample:
            note(f"[{number}{f'/{self.total}' if self.total else ''}] {answer.label['text']}")
        parts = [f"prompt {number}"] if self.is_file else []
        if name:
            parts.append(f"id {name}")
        if len(answer.samples) > 1:
            parts.append(f"sample {self.sample + 1}")
        if parts:
            print(inert(f"==> {', '.join(parts)} <=="), flush=True)

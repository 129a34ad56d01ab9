"""Shows text as it is decoded."""

from typing import Any

from specops._messages import inert
from specops.runtime.text import decode


class Printer:
    """The last `held` characters wait, since they may turn out to begin a stop string."""

    def __init__(self, tokenizer: Any, held: int = 0) -> None:
        self.tokenizer, self.held = tokenizer, held
        self.text = ""
        self.tokens = self.shown = 0

    def __call__(self, tokens: list[int]) -> None:
        if len(tokens) == self.tokens:
            return
        self.text, self.tokens = decode(self.tokenizer, tokens), len(tokens)
        ready = max(len(self.text.rstrip("\ufffd")) - self.held, self.shown)  # a character may be split over tokens
        print(inert(self.text[self.shown : ready]), end="", flush=True)
        self.shown = ready

    def end(self, text: str | None = None) -> None:
        """`text` is the whole, if that is not what the tokens spell."""
        print(inert((self.text if text is None else text)[self.shown :]), flush=True)

"""A result's text, and the stop strings in it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

CONTEXT = 4  # characters that may decode otherwise at a window's start: a part of one, or a space


class Stop(NamedTuple):
    length: int  # in tokens, with the one that completes the string
    string: str
    text: str  # before it


def decode(tokenizer: Any, tokens: Sequence[int], special: bool = False) -> str:
    return tokenizer.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False)


def first_stop(tokenizer: Any, strings: Sequence[str], tokens: list[int], known: int) -> Stop | None:
    """The first string that a token after the `known` ones completes, so that it does not matter how they came.

    Special tokens count only for a string that spells one: "end" must not be found in "<|im_end|>".
    """
    kinds = [[each for each in strings if _spells_special(tokenizer, each) == special] for special in (False, True)]
    found = (_first_stop(tokenizer, own, tokens, known, bool(special)) for special, own in enumerate(kinds) if own)
    return min(filter(None, found), key=lambda stop: (stop.length, len(stop.text)), default=None)


@functools.lru_cache(1024)
def _spells_special(tokenizer: Any, string: str) -> bool:
    tokens = tokenizer.encode(string, add_special_tokens=False)
    return decode(tokenizer, tokens) != (whole := decode(tokenizer, tokens, special=True)) and string in whole


def _first_stop(tokenizer: Any, strings: list[str], tokens: list[int], known: int, special: bool) -> Stop | None:
    def window(end: int) -> str:
        return decode(tokenizer, tokens[start:end], special)

    needed = max(map(len, strings)) + CONTEXT
    start = max(known - needed, 0)
    while start and len(window(known)) < needed:
        start = max(2 * start - known, 0)
    if not any(map(window(len(tokens)).__contains__, strings)):
        return None
    for length in range(known + 1, len(tokens) + 1):
        seen, text = len(window(length - 1).rstrip("\ufffd")), window(length)
        places = [(text.find(string, max(seen - len(string) + 1, 0)), string) for string in strings]
        if found := [each for each in places if each[0] >= 0]:
            place, string = min(found)
            whole = next(end for end in range(length, start - 1, -1) if text[:place].startswith(window(end)))
            return Stop(length, string, decode(tokenizer, tokens[:whole]) + text[len(window(whole)) : place])
    return None

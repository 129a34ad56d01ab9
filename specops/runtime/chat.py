"""Turns a chat into tokens. Only its template makes control tokens: what the messages say stays text."""

import copy
import functools
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

PIECE = 1 << 15  # characters that are counted at once
TOKENS_A_CUT = 16  # more than a cut between two pieces adds


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the text is not valid Unicode") from None


class ChatTokenizer:
    """`escape` hides the control tokens in users' text, `render` applies the template, and `encode` gives the ids."""

    def __init__(self, tokenizer: Any, processor: Any = None) -> None:
        self.tokenizer, self.templated = tokenizer, processor or tokenizer
        self.has_template = bool(self.templated.chat_template)
        template = str(self.templated.chat_template)
        # Some turn markers, such as DeepSeek's, are not flagged as special.
        self.controls = {
            token.content: (number, token)
            for number, token in tokenizer.added_tokens_decoder.items()
            if (token.special and token.content.strip())
            or re.match("<[|\uff5c]", token.content)
            or (token.content.startswith(("<", "[")) and token.content in template)
        }
        self.control_ids = {number for number, _ in self.controls.values()}
        self.pattern = re.compile("|".join(map(re.escape, sorted(self.controls, key=len, reverse=True))) or "(?!)")
        self.secret = uuid.uuid4().hex  # no text has it, and templates pass it on unchanged
        self.takes_parts = bool(processor)
        if self.has_template and not processor:  # LLaVA's template, for one, drops what is not a list of parts
            self.takes_parts = len({self.render([{"role": "user", "content": text}]) for text in "ab"}) == 1

    def escape(self, value: Any) -> Any:
        """Of a string, or of all those in lists and dictionaries."""
        if isinstance(value, str):
            return self.pattern.sub(lambda found: f"{self.secret}{found[0].encode().hex()}x", value)
        if isinstance(value, dict):
            return {self.escape(name): self.escape(item) for name, item in value.items()}
        return [*map(self.escape, value)] if isinstance(value, list) else value

    def render(self, messages: Sequence[Mapping[str, Any]], tools: Any = None) -> str:
        if self.takes_parts:
            messages = [
                {**each, "content": [{"type": "text", "text": each["content"]}]}
                if isinstance(each["content"], str)
                else each
                for each in messages
            ]
        try:
            return self.templated.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the model's chat template refuses it: {error}") from None

    def is_longer(self, text: str, limit: int) -> bool:
        """True only if it surely has more tokens. The cost follows the limit, however long the text is."""
        count = 0
        for start in range(0, len(text) if len(text) > max(PIECE, limit) else 0, PIECE):
            piece = self._unescape(text[start : start + PIECE])
            count += len(self.tokenizer.encode(piece, add_special_tokens=False, verbose=False)) - TOKENS_A_CUT
            if count > limit:
                return True
        return False

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        check_unicode(text)
        if (plain := self._ordinary_tokens(text)) is not None:
            return self.tokenizer.encode(text, verbose=False) if add_special_tokens else plain
        backend, originals = self._with_aliases
        aliased = self._unescape(self.pattern.sub(lambda found: self._alias(found[0]), text))
        encoding, tokens = backend.encode(aliased, add_special_tokens=add_special_tokens), []
        for token, is_added in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
            if token in self.control_ids and not is_added and token != self.tokenizer.unk_token_id:
                # Some vocabularies also reach a control token by merging its letters.
                tokens += [
                    piece.id for letter in backend.id_to_token(token) for piece in backend.model.tokenize(letter)
                ]
            else:
                tokens.append(originals.get(token, token))
        return tokens

    def is_ordinary(self, text: str) -> bool:
        return self._ordinary_tokens(text) is not None

    def _ordinary_tokens(self, text: str) -> list[int] | None:
        """The tokenizer's own ids, if they will do. It may also find control tokens in text that it has normalised."""
        if self.secret in text:
            return None
        tokens = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        found = sum(token in self.control_ids and token != self.tokenizer.unk_token_id for token in tokens)
        return tokens if found <= len(self.pattern.findall(text)) else None

    def _unescape(self, text: str) -> str:
        return re.sub(f"{self.secret}((?:[0-9a-f]{{2}})+)x", lambda found: bytes.fromhex(found[1]).decode(), text)

    def _alias(self, control: str) -> str:
        return f"<{self.secret}-{self.controls[control][0]}>"

    @functools.cached_property
    def _with_aliases(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that knows the control tokens only by secret names, and the ids that those stand for."""
        from tokenizers import AddedToken

        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise ValueError("it spells a control token, which this model's tokenizer cannot keep as text")
        backend = copy.deepcopy(self.tokenizer.backend_tokenizer)
        backend.no_truncation()
        backend.no_padding()
        backend.add_special_tokens([AddedToken(control, special=True, normalized=False) for control in self.controls])
        backend.encode_special_tokens = True
        backend.add_tokens(
            [
                AddedToken(self._alias(name), lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)
                for name, (_, token) in self.controls.items()
            ]
        )
        return backend, {backend.token_to_id(self._alias(name)): number for name, (number, _) in self.controls.items()}

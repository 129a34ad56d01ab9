"""Turns prompts, with or without images, into what `Decoder` takes."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from specops._messages import note
from specops.cli.images import read_image
from specops.cli.prompts import IMAGE, Message, Prompt, parts_of, text_of
from specops.runtime.architecture import context_length
from specops.runtime.chat import ChatTokenizer, check_unicode
from specops.runtime.loading import load_config, load_processor, load_tokenizer, takes_images

CHAT_URLS = ("/v1/chat/completions", "/v1/responses")


class Encoded(NamedTuple):
    tokens: list[int]
    image_inputs: Any = None  # the processor's, for `Encoder.features`


class Encoder:
    """It loads no weights.

    `system` serves prompts that have none, and `images` come before each prompt's own. A prompt must leave `room` for
    its answer in the model's context.
    """

    def __init__(
        self,
        model: str,
        *,
        raw: bool = False,
        system: str | None = None,
        images: Sequence[Path] = (),
        no_split: bool = False,
        room: int = 1,
    ) -> None:
        self.model, self.raw, self.system, self.images = model, raw, system, tuple(images)
        config = load_config(model)
        self.limit, self.room = context_length(config), room
        self.vocabulary = config.get_text_config(decoder=True).vocab_size
        self.processor = load_processor(model) if takes_images(model) else None
        if images and not self.processor:
            raise ValueError(f"{model} takes no images")
        self.tokenizer = self.processor.tokenizer if self.processor else load_tokenizer(model)
        self.chat = ChatTokenizer(self.tokenizer, self.processor)
        self.mark = str(self.processor.image_token) if self.processor else ""
        splits = self.processor and hasattr(self.processor.image_processor, "do_image_splitting")
        self.options = {"do_image_splitting": False} if no_split and splits else {}
        # Successive prompts about the same images process them once.
        self._processed: tuple[Any, Encoded] | None = None
        self._embedded: tuple[Any, Tensor] | None = None

    def encode(self, prompt: Prompt) -> Encoded:
        """An error starts with the prompt's place."""
        with _naming(prompt):
            (text, plain), images = self._plain(prompt), self.images_of(prompt)
            encoded = self._with_images(prompt, text, plain, images) if images else Encoded(plain)
            self._check_length(encoded.tokens)
        return encoded

    def check(self, prompt: Prompt) -> None:
        """Refuses what `encode` would, as far as that shows without reading its images."""
        with _naming(prompt):
            self._plain(prompt)

    def accepted(self, prompts: Iterable[Prompt], skip_refused: bool) -> Iterator[Prompt]:
        """Those that pass `check`."""
        passed, refused, first = 0, 0, ""
        for prompt in prompts:
            try:
                self.check(prompt)
            except ValueError as error:
                if not skip_refused:
                    raise ValueError(f"{error}. To leave out such prompts, pass --skip-refused") from None
                refused, first = refused + 1, first or str(error)
            else:
                passed += 1
                yield prompt
        if refused and not passed:
            raise ValueError(f"every prompt is refused. The first is {first}")
        if refused:
            note(f"specops: skipped {refused:,} of {refused + passed:,} prompts. The first is {first}")

    def features(self, encoded: Encoded, decoder: Any) -> Tensor | None:
        """What `Decoder` takes as this prompt's `images`."""
        if encoded.image_inputs is None:
            return None
        if not self._embedded or self._embedded[0] is not encoded.image_inputs:
            self._embedded = encoded.image_inputs, decoder.embed_images(encoded.image_inputs)
        return self._embedded[1]

    def images_of(self, prompt: Prompt) -> tuple[Path, ...]:
        """To a model that takes no images, the images that a record lists are one more field that is not read."""
        return (*self.images, *prompt.images) if self.processor else ()

    def _too_long(self, count: str) -> ValueError:
        answer = f"of which --max-new-tokens takes {self.room:,}" if self.room > 1 else "the answer included"
        return ValueError(f"it has {count} tokens, and the model's context holds {self.limit:,}, {answer}")

    def _check_length(self, tokens: list[int]) -> None:
        if len(tokens) + self.room > self.limit:
            raise self._too_long(f"{len(tokens):,}")
        if not tokens:
            raise ValueError("it has none of the model's tokens")

    def _plain(self, prompt: Prompt) -> tuple[str, list[int]]:
        """Its text and tokens, with one token for each image."""
        for message in prompt.messages:  # before anything copies or searches it
            self._check(text_of(message))
        text = self._check(self._text(prompt, len(self.images_of(prompt))))
        self._check_length(tokens := self.chat.encode(text, self._adds_special(prompt, text)))
        token = max(set(tokens) - {self.tokenizer.convert_tokens_to_ids(self.mark) if self.mark else None}, default=0)
        if token >= self.vocabulary:
            raise ValueError(
                f"the tokenizer of {self.model} is larger than its model: it gives {self.tokenizer.decode([token])!r} "
                f"the id {token:,}, and the model has {self.vocabulary:,} tokens"
            )
        return text, tokens

    def _is_templated(self, prompt: Prompt) -> bool:
        return self.chat.has_template and not self.raw and not prompt.is_completion

    def _adds_special(self, prompt: Prompt, text: str) -> bool:
        """A tokenizer's template writes them itself, and a text that has its BOS gets no second one."""
        bos = self.tokenizer.bos_token
        return (bool(self.processor) or not self._is_templated(prompt)) and not (bos and text.startswith(bos))

    def _check(self, text: str) -> str:
        check_unicode(text)
        if self.chat.is_longer(text, self.limit):
            raise self._too_long(f"over {self.limit:,}")
        return text

    def _text(self, prompt: Prompt, image_count: int) -> str:
        messages, tools = list(prompt.messages), prompt.options.get("tools") or None
        if self.raw and prompt.url in CHAT_URLS:
            raise ValueError(f"a request for {prompt.url} needs the chat template, and --raw leaves it out")
        if self.system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system})
        placed = sum(parts_of(message).count(IMAGE) for message in messages)
        if placed > image_count:
            raise ValueError(
                "it has images, which are not read here" if self.processor else f"{self.model} takes no images"
            )
        if not self.raw:
            messages, tools = self.chat.escape(messages), self.chat.escape(tools)
        elif self.mark and (marks := sum(text_of(message).count(self.mark) for message in messages)):
            placed += marks
            if placed != image_count:
                raise ValueError(
                    f"it has {placed} {self.mark} marks for {image_count} images: give each one, or leave them out"
                )
        if image_count > placed:
            first = next((n for n, message in enumerate(messages) if message["role"] == "user"), -1)
            messages[first] = messages[first] | {
                "content": [IMAGE] * (image_count - placed) + parts_of(messages[first])
            }
        return self.chat.render(messages, tools) if self._is_templated(prompt) else self._joined(messages, tools)

    def _joined(self, messages: list[Message], tools: Any) -> str:
        if tools or any(message["role"] not in ("system", "user") for message in messages):
            without = "--raw" if self.raw else "a plain completion"
            reason = f"{without} leaves it out" if self.chat.has_template or self.raw else f"{self.model} has none"
            raise ValueError(f"earlier answers and tools need a chat template, and {reason}")
        return "\n\n".join("".join(part.get("text", self.mark) for part in parts_of(each)) for each in messages)

    def _with_images(self, prompt: Prompt, text: str, plain: list[int], paths: tuple[Path, ...]) -> Encoded:
        """The processor turns each image's one token into many. What follows the last image stays as it is."""
        mark = self.tokenizer.convert_tokens_to_ids(self.mark)
        if plain.count(mark) != len(paths):
            raise ValueError(f"the model's chat template has places for {plain.count(mark)} of its {len(paths)} images")
        end = len(plain) - plain[::-1].index(mark)
        key, rest = (paths, plain[:end]), plain[end:]
        if self._processed and self._processed[0] == key:
            return Encoded(self._processed[1].tokens + rest, self._processed[1].image_inputs)
        images = [*map(read_image, paths)]
        inputs = self._process(text, images, self._adds_special(prompt, text))
        tokens = inputs["input_ids"][0].tolist()
        if not self.chat.is_ordinary(text):  # the processor read it as escaped, so only the images' tokens are its own
            each = (self._process(self.mark, [image], False)["input_ids"][0].tolist() for image in images)
            tokens = [token for one in plain for token in (next(each) if one == mark else [one])]
        start = tokens[: len(tokens) - len(rest)]
        self._processed = (key, Encoded(start, inputs)) if start + rest == tokens else None
        return Encoded(tokens, inputs)

    def _process(self, text: str, images: list[Any], special: bool) -> Any:
        assert self.processor
        options = {"return_tensors": "pt", "add_special_tokens": special, **self.options}
        return self.processor(text=[text], images=[images], **options)


@contextlib.contextmanager
def _naming(prompt: Prompt) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise ValueError(f"{prompt.place}: {error}") from None

"""Turns prompts, with or without images, into what `Decoder` takes."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from specops.cli.images import read_image
from specops.cli.prompts import Question, read_prompts, read_questions
from specops.decoding import Decoder
from specops.runtime.loading import check_unicode, encode, load_processor, load_tokenizer, takes_images


def add_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--raw", action="store_true", help="do not apply the model's chat template")
    add("--no-split", action="store_true", help="read each image whole, not also in tiles: faster, and less detailed")


def questions_in(path: Path, model: str) -> list[Question]:
    """To a model that takes no images, the images of a record are one more field that is not read."""
    prompts = read_prompts(path)  # its faults need no model
    return read_questions(path) if takes_images(model) else [*map(Question, prompts)]


class Encoder:
    """Checks all the questions when it is made, before any model is loaded."""

    def __init__(self, model: str, questions: Sequence[Question], raw: bool, no_split: bool) -> None:
        self.raw, self.processor = raw, load_processor(model) if takes_images(model) else None
        self.tokenizer = self.processor.tokenizer if self.processor else load_tokenizer(model)
        splits = self.processor and hasattr(self.processor.image_processor, "do_image_splitting")
        self.options = {"do_image_splitting": False} if no_split and splits else {}
        self.last: tuple[Any, list[int], Tensor] | None = None  # some images, their tokens and their features
        if not self.processor and any(question.images for question in questions):
            raise ValueError(f"{model} takes no images")
        for number, question in enumerate(questions, 1):
            try:
                self._text(question)
            except ValueError as error:
                raise ValueError(f"prompt {number}: {error}") from None
        for path in dict.fromkeys(path for question in questions for path in question.images):
            read_image(path)

    def __call__(self, question: Question, decoder: Decoder) -> tuple[list[int], Tensor | None]:
        """Its tokens, and its images' features. Successive questions about the same images process them once."""
        if not self.processor:
            return encode(self.tokenizer, question.text, chat=not self.raw), None
        text = self._text(question)
        special = {"add_special_tokens": not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))}
        plain = self.tokenizer.encode(text, **special)
        if not question.images:
            return plain, None
        # The processor turns each image's one token into many. What follows the last image stays as it is.
        end = len(plain) - plain[::-1].index(self.tokenizer.convert_tokens_to_ids(str(self.processor.image_token)))
        key, rest = (question.images, plain[:end]), plain[end:]
        if self.last and self.last[0] == key:
            return self.last[1] + rest, self.last[2]
        images = [[read_image(path) for path in question.images]]
        inputs = self.processor(text=[text], images=images, return_tensors="pt", **special, **self.options)
        tokens, features = inputs["input_ids"][0].tolist(), decoder.embed_images(inputs)
        start = tokens[: len(tokens) - len(rest)]
        self.last = (key, start, features) if start + rest == tokens else None
        return tokens, features

    def _text(self, question: Question) -> str:
        check_unicode(question.text)
        if not self.processor:
            return question.text
        mark, count = str(self.processor.image_token), len(question.images)
        if (marks := question.text.count(mark)) not in (0, count):
            raise ValueError(f"it has {marks} {mark} marks for {count} images: give each image one, or leave them out")
        if self.raw or not self.processor.chat_template:
            return mark * (count - marks) + question.text
        parts = [{"type": "image"}] * (count - marks) + [{"type": "text", "text": question.text}]
        return self.processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)

"""`specops train`: fits a DREAM drafter to a model, on the model's own answers."""

import argparse
import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specops._checks import amount, whole_number
from specops._library import MAX_POSITIONS, MAX_VOCABULARY
from specops._messages import inert, note
from specops.cli.encoder import Encoder
from specops.cli.images import find_images, read_image
from specops.cli.prompts import Prompt, read_prompts
from specops.decoding import Decoder
from specops.dream._answers import Answer, Recorder
from specops.dream._network import Config
from specops.dream._training import AnswerFiles, Run, Settings, fingerprint, sole_use
from specops.runtime.loading import check_model_name, load_model

PROMPTS_AT_ONCE = 32
MAX_QUESTIONS = 1_000_000
LINE_SECONDS = 30  # between lines of progress, where there is no terminal to draw a bar on


def run(args: argparse.Namespace) -> None:
    # This may take hours, so whatever can be refused is refused first.
    settings = Settings(
        whole_number("--epochs", args.epochs, 0, 10**6),
        whole_number("--batch", args.batch, 1, 10**4),
        amount("--learning-rate", args.learning_rate, 1e-12, 1),
        args.loss,
        amount("--inner-weight", args.inner_weight),
        whole_number("--vocab-size", args.vocab_size, 1, MAX_VOCABULARY),
        args.seed,
    )
    whole_number("--max-new-tokens", args.max_new_tokens, 2, MAX_POSITIONS)
    amount("--temperature", args.temperature)
    fraction = amount("--image-fraction", args.image_fraction, most=1)
    asked = [*itertools.islice(read_prompts(args.prompts), MAX_QUESTIONS + 1)]
    check_model_name(args.model, args.device)
    encoder = Encoder(args.model, raw=args.raw, no_split=args.no_split, room=args.max_new_tokens)
    asked = _checked(asked, args.images, encoder, args.skip_refused)
    model = load_model(args.model, args.device)
    config = Config.fitting(model, cross_attention=not args.no_cross_attention, image_fraction=fraction)
    recipe = {"model": fingerprint(model), "prompts and images": _digest(asked)}
    recipe |= {name: getattr(args, name) for name in ("raw", "no_split", "max_new_tokens", "temperature")}

    with sole_use(args.output):
        training, folder = Run(args.output, model, config, settings, recipe), args.answers or args.output
        files = AnswerFiles(folder, math.ceil(len(asked) / PROMPTS_AT_ONCE), recipe, config)
        if files.missing():  # once all are there, any number of runs may read them
            with contextlib.nullcontext() if folder.resolve() == args.output.resolve() else sole_use(folder):
                _answer(args, model, encoder, asked, files)
        answers = files.all()
        _fit(training, answers)
    tokens = sum(len(answer.inner) for answer in answers)
    print(inert(f"{training.done:,} steps on {len(answers):,} answers of {tokens:,} tokens. Wrote {args.output}"))


def _checked(prompts: Sequence[Prompt], folders: Sequence[Path], encoder: Encoder, skip_refused: bool) -> list[Prompt]:
    """Each prompt about each image. Only the processing of images, which is slow, is left for later."""
    images = find_images(folders)
    if images and not encoder.processor:
        raise ValueError(f"{encoder.model} takes no images")
    whole_number("the number of prompts times that of images", len(prompts) * max(len(images), 1), 1, MAX_QUESTIONS)
    with_first = (dataclasses.replace(each, images=(*images[:1], *encoder.images_of(each))) for each in prompts)
    prompts = [*encoder.accepted(with_first, skip_refused)]
    for path in dict.fromkeys([*images, *(path for prompt in prompts for path in prompt.images)]):
        read_image(path)
    others = [dataclasses.replace(each, images=(image, *each.images[1:])) for image in images[1:] for each in prompts]
    return [*prompts, *others]


def _digest(asked: Sequence[Prompt]) -> str:
    """By the images' contents, so that a folder may be moved. Stored runs hold it, so it must not change."""
    paths = {path for prompt in asked for path in prompt.images}
    contents = {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}
    everything = [[_said(prompt), *map(contents.get, prompt.images)] for prompt in asked]
    return hashlib.sha256(json.dumps(everything).encode()).hexdigest()[:12]


def _said(prompt: Prompt) -> Any:
    tools = prompt.options.get("tools")
    return prompt.messages[0]["content"] if len(prompt.messages) == 1 and not tools else [prompt.messages, tools]


class Progress:
    """A bar on a terminal, and elsewhere a line now and then."""

    def __init__(self, doing: str, done: int, total: int, unit: str) -> None:
        from tqdm import tqdm

        if 0 < done < total:
            note(f"specops: resuming after {done:,} of {total:,} {unit}")
        self.bar = tqdm(desc=doing, initial=done, total=total, unit=f" {unit}", disable=None, leave=False)
        self.doing, self.first, self.done, self.total, self.unit = doing, done, done, total, unit
        self.began = self.shown = time.monotonic()

    def add(self, count: int, remark: str = "") -> None:
        self.done, now = self.done + count, time.monotonic()
        if not self.bar.disable:
            self.bar.set_postfix_str(remark.lstrip(", "), refresh=False)
            self.bar.update(count)
        if self.done == self.total or (self.bar.disable and now - self.shown >= LINE_SECONDS):
            self.shown, minutes = now, (now - self.began) / 60
            left = minutes * (self.total - self.done) / (self.done - self.first)
            self.bar.close()
            timing = f"about {left:.1f} minutes left" if left else f"in {minutes:.1f} minutes"
            note(f"{self.doing}: {self.done:,} of {self.total:,} {self.unit}{remark}, {timing}")


def _answer(
    args: argparse.Namespace, model: Any, encoder: Encoder, asked: Sequence[Prompt], files: AnswerFiles
) -> None:
    batches = {n: range(len(asked))[n * PROMPTS_AT_ONCE : (n + 1) * PROMPTS_AT_ONCE] for n in files.missing()}
    if not batches:  # another run has just finished them
        return
    recorder = Recorder(model)
    decoder = Decoder(model, recorder)

    def stream(batch: range) -> Any:
        encoded = (encoder.encode(asked[index]) for index in batch)
        prompts, images = zip(*((each.tokens, encoder.features(each, decoder)) for each in encoded), strict=True)
        try:
            return decoder.stream(prompts, args.max_new_tokens, temperature=args.temperature, seed=batch, images=images)
        except ValueError as error:
            raise ValueError(f"among prompts {batch.start + 1} to {batch.stop}: {error}") from None

    progress = Progress("answering", len(asked) - sum(map(len, batches.values())), len(asked), "prompts")
    with progress.bar:
        for number, batch in batches.items():
            for _ in stream(batch):
                pass
            files.add(number, recorder.answers())
            progress.add(len(batch))


def _fit(training: Run, answers: Sequence[Answer]) -> None:
    progress, losses = Progress("training", training.done, training.steps(answers), "steps"), []

    def report(loss: float) -> None:
        losses.append(loss)
        progress.add(1, f", loss {statistics.fmean(losses[-32:]):.3f}")

    with progress.bar:
        training.fit(answers, report)

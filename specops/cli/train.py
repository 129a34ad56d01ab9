"""`specops train`: fits a DREAM or a DSpark drafter to a model, on the model's own answers."""

import argparse
import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import math
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from specops._checks import amount, whole_number
from specops._library import MAX_POSITIONS, MAX_VOCABULARY
from specops._messages import inert, note
from specops.cli.arguments import TRAIN_DEFAULTS
from specops.cli.encoder import Encoder
from specops.cli.images import find_images, read_image
from specops.cli.prompts import Prompt, read_prompts
from specops.decoding import Decoder
from specops.dream._training import DreamLearner, DreamSettings
from specops.runtime.loading import check_model_name, load_model
from specops.training.answers import AnswerFiles, fingerprint
from specops.training.dspark.learner import DSparkLearner, DSparkSettings
from specops.training.files import sole_use
from specops.training.learner import Learner
from specops.training.run import Run

MAX_QUESTIONS = 1_000_000
LINE_SECONDS = 30  # between lines of progress, where there is no terminal to draw a bar on


def run(args: argparse.Namespace) -> None:
    # This may take hours, so whatever can be refused is refused first.
    _fill_in_defaults(args)
    make_learner = _learner_for(args)
    whole_number("--max-new-tokens", args.max_new_tokens, 2, MAX_POSITIONS)
    amount("--temperature", args.temperature)
    asked = [*itertools.islice(read_prompts(args.prompts), MAX_QUESTIONS + 1)]
    check_model_name(args.model, args.device)
    encoder = Encoder(args.model, raw=args.raw, no_split=bool(args.no_split), room=args.max_new_tokens)
    if encoder.processor and args.kind == "dspark":
        raise ValueError(f"--kind dspark is for text-only models, and {args.model} takes images: use --kind dream")
    asked = _checked(asked, args.images or [], encoder, args.skip_refused)
    model = load_model(args.model, args.device)
    learner, recipe = make_learner(model), {"model": fingerprint(model), "prompts and images": _digest(asked)}
    recipe |= {name: getattr(args, name) for name in ("raw", "no_split", "max_new_tokens", "temperature", "weights")}

    with sole_use(args.output):
        folder = args.answers or args.output
        files = AnswerFiles(folder, math.ceil(len(asked) / learner.prompts_at_once), recipe, learner)
        is_answered, training = not files.missing(), Run(args.output, learner, recipe)
        if not is_answered:  # once all are there, any number of runs may read them
            with contextlib.nullcontext() if folder.resolve() == args.output.resolve() else sole_use(folder):
                _answer(args, model, encoder, asked, files)
        training.start(answers := files.all())
        outcome = f"Wrote {args.output}"
        if training.is_written:
            outcome = f"{args.output} was finished already. To write it again, delete its model.safetensors"
        _fit(training)
    tokens = sum(len(answer.likely) for answer in answers)
    print(inert(f"{training.done:,} steps on {len(answers):,} answers of {tokens:,} tokens. {outcome}"))


def _fill_in_defaults(args: argparse.Namespace) -> None:
    own = TRAIN_DEFAULTS[args.kind]
    for kind, defaults in TRAIN_DEFAULTS.items():
        for name in defaults:
            if getattr(args, name) is None:
                setattr(args, name, own.get(name))
            elif name not in own:
                raise ValueError(f"--{name.replace('_', '-')} is for --kind {kind}")


def _learner_for(args: argparse.Namespace) -> Callable[[Any], Learner]:
    """Checks the settings before the model is there."""
    common = (
        whole_number("--epochs", args.epochs, 0, 10**6),
        whole_number("--batch", args.batch, 1, 10**4),
        amount("--learning-rate", args.learning_rate, 1e-12, 1),
        whole_number("--vocab-size", args.vocab_size, 1, MAX_VOCABULARY),
        args.seed,
    )
    if args.kind == "dream":
        settings = DreamSettings(*common, args.loss, amount("--inner-weight", args.inner_weight))
        fraction = amount("--image-fraction", args.image_fraction, most=1)
        options = {"cross_attention": not args.no_cross_attention, "image_fraction": fraction}
        return functools.partial(DreamLearner, settings=settings, **options)
    if args.weights and args.device != "cpu":
        raise ValueError(f"--weights {args.weights} is for a CPU")
    sizes = whole_number("--block-size", args.block_size, 1, 16), whole_number("--layers", args.layers, 1, 16)
    return functools.partial(DSparkLearner, settings=DSparkSettings(*common, *sizes), name=args.model)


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
    size = files.learner.prompts_at_once
    batches = {n: range(len(asked))[n * size : (n + 1) * size] for n in files.missing()}
    if not batches:  # another run has just finished them
        return
    recorder = files.learner.recorder()
    decoder = Decoder(model, recorder, weights=args.weights)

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


def _fit(training: Run) -> None:
    progress, losses = Progress("training", training.done, training.total, "steps"), collections.deque[float](maxlen=32)
    with progress.bar:
        for loss in training.fit():
            losses.append(loss)
            progress.add(1, f", loss {statistics.fmean(losses):.3f}")

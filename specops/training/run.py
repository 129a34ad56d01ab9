"""The passes over the answers, with a checkpoint to resume from."""

import dataclasses
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specops.training.files import CONFIG, WEIGHTS, check_same, damaged, expecting_parts, read_tensors, write_tensors
from specops.training.learner import Learner

CHECKPOINT = "checkpoint.safetensors"
CHECKPOINT_SECONDS = 60
WARM_UP = 0.05  # of the steps


class Run:
    """Each step's batch, noise and rate follow from its number, so a resumed run ends with the very same weights."""

    def __init__(self, folder: Path, learner: Learner, recipe: Mapping[str, Any]) -> None:
        self.folder, self.learner, self.settings = folder, learner, learner.settings
        self.path, self.kind = folder / CHECKPOINT, f"{learner.format}-checkpoint"
        self.terms = {**recipe, **dataclasses.asdict(self.settings)}
        self.done = self.total = self.examples = 0
        self.stored: dict[str, Tensor] = {}
        if is_resumed := self.path.exists():
            self.stored, fields = read_tensors(self.path, self.kind)
            with expecting_parts(self.path):
                check_same(self.path, fields["terms"], self.terms)
                self.done = fields["done"]
        learner.claim(folder, is_resumed)
        if not is_resumed and (folder / WEIGHTS).exists():
            raise ValueError(f"{folder} already holds a drafter, and no checkpoint to resume: choose another folder")

    def start(self, answers: Sequence[Any]) -> None:
        if not answers:
            raise ValueError("every answer ended at its first token, so there is nothing to learn from")
        self.examples = self.learner.start(answers)
        self.total = self.settings.epochs * math.ceil(self.examples / self.settings.batch)
        if self.stored:
            self._restore()

    @property
    def is_written(self) -> bool:
        """Then it is left as it is: a DREAM drafter may have learnt more since."""
        return self.done == self.total and all((self.folder / file).exists() for file in (CONFIG, WEIGHTS))

    def fit(self) -> Iterator[float]:
        """Yields the loss of each step that is left, and then writes the drafter."""
        if self.is_written:
            return
        saved = time.monotonic()
        while self.done < self.total:
            loss = self._step()
            self.done += 1
            if time.monotonic() - saved >= CHECKPOINT_SECONDS:
                self._save()
                saved = time.monotonic()
            yield loss
        self._save()
        self.learner.save(self.folder)

    def _step(self) -> float:
        settings, (epoch, place) = self.settings, divmod(self.done, self.total // self.settings.epochs)
        chosen = torch.randperm(self.examples, generator=settings.generator("order", epoch)).split(settings.batch)[
            place
        ]
        rate = settings.learning_rate * min((self.done + 1) / (WARM_UP * self.total), 1 - self.done / self.total)
        return self.learner.step(chosen.tolist(), rate, settings.generator("noise", self.done))

    def _states(self) -> Iterator[tuple[str, Tensor, dict[str, Tensor]]]:
        """Each parameter's name in the checkpoint, itself, and its optimiser's state for it."""
        names = {parameter: name for name, parameter in self.learner.network.named_parameters()}
        for kind, optimizer in self.learner.optimizers.items():
            for parameter in optimizer.param_groups[0]["params"]:
                yield f"{kind}/{names[parameter]}/", parameter, optimizer.state[parameter]

    def _save(self) -> None:
        moments = {prefix + part: moment for prefix, _, state in self._states() for part, moment in state.items()}
        tensors = self.learner.network.state_dict() | moments
        write_tensors(self.path, self.kind, tensors, done=self.done, terms=self.terms)

    def _restore(self) -> None:
        for prefix, parameter, state in self._states():
            for name in [name for name in self.stored if name.startswith(prefix)]:
                state[name.removeprefix(prefix)] = self.stored.pop(name).to(parameter.device, copy=True)
            if self.done and not state:
                raise damaged(self.path, f"it lacks {prefix}")
        try:
            self.learner.network.load_state_dict(self.stored)
        except RuntimeError as error:
            raise damaged(self.path, f"{str(error).splitlines()[1].strip():.300}") from None
        self.stored = {}

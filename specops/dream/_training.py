"""A training run that resumes: first the target's answers, a batch to a file, and then the passes over them."""

import contextlib
import dataclasses
import fcntl
import hashlib
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specops._files import remove_abandoned
from specops.dream import _storage
from specops.dream._answers import Answer, feature_moments, likeliest_tokens
from specops.dream._fitting import Fitter
from specops.dream._network import Config, Network
from specops.runtime.admission import admit

CHECKPOINT = "checkpoint.safetensors"
CHECKPOINT_SECONDS = 60
WARM_UP = 0.05  # of the steps


@dataclass(frozen=True)
class Settings:
    epochs: int
    batch: int
    learning_rate: float
    loss: str
    inner_weight: float
    vocab_size: int
    seed: int


@contextlib.contextmanager
def sole_use(folder: Path) -> Iterator[None]:
    """The lock ends with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"{folder} is in use by another `specops train`") from None
        remove_abandoned(folder)
        yield


@contextlib.contextmanager
def _expecting_parts(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise _storage.damaged(path, f"it lacks {error}") from None


def fingerprint(model: Any) -> str:
    """Tells one model's weights from another's, whatever they are called."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(str(parameter.flatten()[:16].tolist()).encode())
    return digest.hexdigest()[:12]


class AnswerFiles:
    """`recipe` is all that the answers depend on. Files that were made by another are refused."""

    def __init__(self, folder: Path, batches: int, recipe: Mapping[str, Any], config: Config) -> None:
        self.config = config
        self.paths, self.recipe = [folder / f"answers-{number:06}.safetensors" for number in range(batches)], recipe
        self.batches: dict[int, list[Answer]] = {}

    def missing(self) -> list[int]:
        """Reads any that have come since it last looked."""
        for number, path in enumerate(self.paths):
            if number not in self.batches and path.exists():
                self.batches[number] = self._read(path)
        return [number for number in range(len(self.paths)) if number not in self.batches]

    def add(self, number: int, answers: Sequence[Answer]) -> None:
        tensors = {f"{i}.{name}": each for i, answer in enumerate(answers) for name, each in answer._asdict().items()}
        _storage.write_tensors(self.paths[number], "answers", tensors, count=len(answers), recipe=self.recipe)
        self.batches[number] = self._read(self.paths[number])

    def all(self) -> list[Answer]:
        return [answer for number in range(len(self.paths)) for answer in self.batches[number]]

    def _read(self, path: Path) -> list[Answer]:
        tensors, fields = _storage.read_tensors(path, "answers")
        with _expecting_parts(path):
            _storage.check_same(path, fields["recipe"], self.recipe)
            answers = [Answer(*(tensors.pop(f"{i}.{name}") for name in Answer._fields)) for i in range(fields["count"])]
        if tensors or not all(answer.fits(self.config) for answer in answers):
            raise _storage.damaged(path, "its tokens or shapes are not those of this model's answers")
        return answers


class Run:
    """Each step's batch, noise and rate follow from its number, so a resumed run ends with the very same weights."""

    def __init__(self, folder: Path, model: Any, config: Config, settings: Settings, recipe: Mapping[str, Any]) -> None:
        self.folder, self.model, self.settings = folder, model, settings
        self.path, self.terms = folder / CHECKPOINT, {**recipe, **dataclasses.asdict(settings)}
        _storage.claim(folder, config)
        self.done, moments = 0, {}
        if self.path.exists():
            tensors, fields = _storage.read_tensors(self.path, "checkpoint")
            with _expecting_parts(self.path):
                _storage.check_same(self.path, fields["terms"], self.terms)
                self.done = fields["done"]
            moments = {name: tensors.pop(name) for name in list(tensors) if name.startswith("adam/")}
            self.network = _storage.restored(self.path, config, tensors)
        elif (folder / _storage.WEIGHTS).exists():
            raise ValueError(f"{folder} already holds a drafter, and no checkpoint to resume: choose another folder")
        else:
            self.network = Network.seeded(config, settings.seed)
        head = admit(model).head
        self.fitter = Fitter(self.network.to(model.device), head, settings.loss, settings.inner_weight)
        for name, parameter in self.network.named_parameters() if moments else ():
            with _expecting_parts(self.path):
                state = {part: moments[f"adam/{name}/{part}"] for part in ("step", "exp_avg", "exp_avg_sq")}
            self.fitter.optimizer.state[parameter] = {
                part: each.to(model.device, copy=True) for part, each in state.items()
            }

    def steps(self, answers: Sequence[Answer]) -> int:
        return self.settings.epochs * math.ceil(len(answers) / self.settings.batch)

    def fit(self, answers: Sequence[Answer], report: Callable[[float], None]) -> None:
        """`report` gets the loss of each step."""
        if not answers:
            raise ValueError("every answer ended at its first token, so there is nothing to learn from")
        total, saved, config = self.steps(answers), time.monotonic(), self.network.config
        if self.done == total and (self.folder / _storage.WEIGHTS).exists():  # it may have learnt more since
            return
        vocab = likeliest_tokens(answers, config.vocab_size, self.settings.vocab_size).to(self.model.device)
        self.network.mean[:], self.network.spread[:] = feature_moments(answers)
        while self.done < total:
            loss = self._step(answers, vocab, total)
            self.done += 1
            if time.monotonic() - saved >= CHECKPOINT_SECONDS:
                self._save()
                saved = time.monotonic()
            report(loss)
        self._save()
        _storage.save_drafter(self.folder, self.network, vocab)

    def _step(self, answers: Sequence[Answer], vocab: Tensor, total: int) -> float:
        settings, embed = self.settings, self.model.get_input_embeddings()
        epoch, place = divmod(self.done, total // settings.epochs)
        chosen = torch.randperm(len(answers), generator=self._generator("order", epoch)).split(settings.batch)[place]
        with torch.no_grad():
            examples = [answers[i].example(embed, self.network.config.image_fraction, vocab.device) for i in chosen]
        rate = settings.learning_rate * min((self.done + 1) / (WARM_UP * total), 1 - self.done / total)
        return self.fitter.step(examples, vocab, rate, self._generator("noise", self.done))

    def _generator(self, purpose: str, number: int) -> torch.Generator:
        digest = hashlib.sha256(f"{self.settings.seed} {purpose} {number}".encode()).digest()
        return torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))

    def _save(self) -> None:
        moments = {
            f"adam/{name}/{part}": moment
            for name, parameter in self.network.named_parameters()
            for part, moment in self.fitter.optimizer.state[parameter].items()
        }
        tensors = self.network.state_dict() | moments
        _storage.write_tensors(self.path, "checkpoint", tensors, done=self.done, terms=self.terms)

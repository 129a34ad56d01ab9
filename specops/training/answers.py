"""The target's own answers, stored a batch to a file."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specops.training.files import check_same, damaged, expecting_parts, read_tensors, write_tensors
from specops.training.learner import Learner


def fingerprint(model: Any) -> str:
    """Tells one model's weights from another's, whatever they are called."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(str(parameter.flatten()[:16].tolist()).encode())
    return digest.hexdigest()[:12]


class AnswerFiles:
    """`recipe` is all that the answers depend on. Files that were made by another are refused."""

    def __init__(self, folder: Path, batches: int, recipe: Mapping[str, Any], learner: Learner) -> None:
        self.learner, self.kind = learner, f"{learner.format}-answers"
        self.paths, self.recipe = [folder / f"answers-{number:06}.safetensors" for number in range(batches)], recipe
        self.batches: dict[int, list[Any]] = {}

    def missing(self) -> list[int]:
        """Reads any that have come since it last looked."""
        for number, path in enumerate(self.paths):
            if number not in self.batches and path.exists():
                self.batches[number] = self._read(path)
        return [number for number in range(len(self.paths)) if number not in self.batches]

    def add(self, number: int, answers: Sequence[Any]) -> None:
        tensors = {f"{i}.{name}": each for i, answer in enumerate(answers) for name, each in answer._asdict().items()}
        write_tensors(self.paths[number], self.kind, tensors, count=len(answers), recipe=self.recipe)
        self.batches[number] = self._read(self.paths[number])

    def all(self) -> list[Any]:
        return [answer for number in range(len(self.paths)) for answer in self.batches[number]]

    def _read(self, path: Path) -> list[Any]:
        (tensors, fields), answer = read_tensors(path, self.kind), self.learner.answer_type
        with expecting_parts(path):
            check_same(path, fields["recipe"], self.recipe)
            answers = [answer(*(tensors.pop(f"{i}.{name}") for name in answer._fields)) for i in range(fields["count"])]
        if tensors or not all(map(self.learner.can_use, answers)):
            raise damaged(path, "its tokens or shapes are not those of this model's answers")
        return answers


def token_masses(answers: Sequence[Any], vocabulary: int) -> Tensor:
    """The probability that the target gave each token, summed over the answers."""
    masses = torch.zeros(vocabulary, dtype=torch.float64)
    for answer in answers:
        masses.index_add_(0, answer.likely.clamp(min=0).flatten(), answer.chances.double().flatten())
    return masses


def likeliest_tokens(masses: Tensor, most: int) -> Tensor:
    """In the order of their ids."""
    return masses.argsort(descending=True, stable=True)[: min(most, int(masses.count_nonzero()))].sort().values

"""What a run asks of a kind of drafter."""

import abc
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class Settings:
    """Each kind adds its own. A checkpoint holds them by name, and is resumed only with the same."""

    epochs: int
    batch: int
    learning_rate: float
    vocab_size: int
    seed: int

    def generator(self, purpose: str, number: int) -> torch.Generator:
        digest = hashlib.sha256(f"{self.seed} {purpose} {number}".encode()).digest()
        return torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))


class Learner(abc.ABC):
    format: str  # starts the name of the format of each file of its runs
    answer_type: Any  # a named tuple of tensors. `likely` and `chances` have a row for each token that the target wrote
    prompts_at_once: int  # and so in a file
    settings: Settings
    network: nn.Module  # these two are there after `start`
    optimizers: dict[str, torch.optim.Optimizer]

    @abc.abstractmethod
    def claim(self, folder: Path, is_resumed: bool) -> None:
        """Refuses a folder in which `save` would replace something else."""

    @abc.abstractmethod
    def recorder(self) -> Any:
        """A `Drafter` that drafts nothing, and whose `answers()` are those of the last batch."""

    @abc.abstractmethod
    def can_use(self, answer: Any) -> bool:
        """Whether training can index with an answer that was read from a file."""

    @abc.abstractmethod
    def start(self, answers: Sequence[Any]) -> int:
        """Makes the untrained network and its optimisers. Gives the number of examples in an epoch."""

    @abc.abstractmethod
    def step(self, examples: Sequence[int], rate: float, noise: torch.Generator) -> float:
        """Learns from those examples, and gives their loss."""

    @abc.abstractmethod
    def save(self, folder: Path) -> None:
        """Writes the drafter, its weights last."""


def clip_gradient(network: nn.Module, loss: torch.Tensor) -> None:
    if not nn.utils.clip_grad_norm_(network.parameters(), 1.0).isfinite():
        raise FloatingPointError(f"the drafter's gradient is not finite, at a loss of {loss.item():g}")

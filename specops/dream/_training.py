"""DREAM as a kind of drafter that a run can fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from specops.dream import _storage
from specops.dream._answers import Answer, Recorder, feature_moments
from specops.dream._fitting import Fitter
from specops.dream._network import Config, Network
from specops.runtime.admission import admit
from specops.training.answers import likeliest_tokens, token_masses
from specops.training.learner import Learner, Settings


@dataclass(frozen=True)
class DreamSettings(Settings):
    loss: str
    inner_weight: float


class DreamLearner(Learner):
    """An example is an answer."""

    format, answer_type, prompts_at_once = _storage.FORMAT, Answer, 32
    settings: DreamSettings
    network: Network

    def __init__(self, model: Any, settings: DreamSettings, **options: Any) -> None:
        self.model, self.settings, self.config = model, settings, Config.fitting(model, **options)

    def claim(self, folder: Path, is_resumed: bool) -> None:
        _storage.claim(folder, self.config)

    def recorder(self) -> Recorder:
        return Recorder(self.model)

    def can_use(self, answer: Answer) -> bool:
        return answer.fits(self.config)

    def start(self, answers: Sequence[Answer]) -> int:
        self.answers, settings, device = answers, self.settings, self.model.device
        self.vocab = likeliest_tokens(token_masses(answers, self.config.vocab_size), settings.vocab_size).to(device)
        self.network = Network.seeded(self.config, settings.seed).to(device)
        self.network.mean[:], self.network.spread[:] = feature_moments(answers)
        self.fitter = Fitter(self.network, admit(self.model).head, settings.loss, settings.inner_weight)
        self.optimizers = {"adam": self.fitter.optimizer}
        return len(answers)

    def step(self, examples: Sequence[int], rate: float, noise: torch.Generator) -> float:
        embed, fraction = self.model.get_input_embeddings(), self.config.image_fraction
        with torch.no_grad():
            batch = [self.answers[index].example(embed, fraction, self.vocab.device) for index in examples]
        return self.fitter.step(batch, self.vocab, rate, noise)

    def save(self, folder: Path) -> None:
        _storage.save_drafter(folder, self.network, self.vocab)

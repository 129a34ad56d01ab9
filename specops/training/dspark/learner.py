"""DSpark as a kind of drafter that a run can fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specops.runtime.admission import admit
from specops.training.answers import likeliest_tokens, token_masses
from specops.training.dspark.answers import Answer, Recorder, Spans
from specops.training.dspark.network import MOST_STRIDE, Network, Rows
from specops.training.dspark.saving import save_drafter
from specops.training.files import CONFIG
from specops.training.learner import Learner, Settings, clip_gradient
from specops.training.muon import BlockMuon

# Trees take their candidates from the logits without the Markov bias, so this share of the rows learns without it.
WITHOUT_MARKOV = 0.3
MEASURED_ANSWERS = 256  # for the sizes of the target's states


@dataclass(frozen=True)
class DSparkSettings(Settings):
    block_size: int
    layers: int


class DSparkLearner(Learner):
    """An example is a span of an answer. `name` is where an engine finds the target."""

    format, answer_type, prompts_at_once = "specops-dspark", Answer, 128
    settings: DSparkSettings
    network: Network

    def __init__(self, model: Any, settings: DSparkSettings, name: str) -> None:
        runner = admit(model)
        self.model, self.settings, self.name, self.device = model, settings, name, model.device
        self.embeddings, self.head = model.get_input_embeddings().weight.detach(), runner.head
        self.vocabulary, self.dtype = len(self.head.weight), fastest_type(model.device)
        size = model.config.get_text_config(decoder=True).hidden_size
        if not self.embeddings.shape == self.head.weight.shape == (self.vocabulary, size):
            raise ValueError(
                f"DSpark needs embeddings and a head of one shape, as wide as the layers: {name}'s are not"
            )
        if runner.depth < 2:
            raise ValueError(f"DSpark reads the states between its target's layers, and {name} has only one layer")
        # Not the last entry of `hidden_states`, which transformers normalises and the engines do not.
        self.target_layers = sorted({runner.depth // 2, 3 * runner.depth // 4, runner.depth - 1})

    def claim(self, folder: Path, is_resumed: bool) -> None:
        if not is_resumed and (folder / CONFIG).exists():
            raise ValueError(f"{folder / CONFIG} exists, and no checkpoint to resume: choose another folder")

    def recorder(self) -> Recorder:
        return Recorder(self.target_layers)

    def can_use(self, answer: Answer) -> bool:
        return answer.fits(self.vocabulary, len(self.target_layers) * self.embeddings.shape[1])

    def start(self, answers: Sequence[Answer]) -> int:
        settings, masses = self.settings, token_masses(answers, self.vocabulary)
        is_whole = settings.vocab_size >= self.vocabulary
        self.vocab = torch.arange(self.vocabulary) if is_whole else likeliest_tokens(masses, settings.vocab_size)
        self.mask_token = int(masses.argmin())
        fixed = self.embeddings, self.head, self.vocab, masses[self.vocab], state_sizes(answers[:MEASURED_ANSWERS])
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.network = Network(*fixed, settings.layers).to(self.device)
        matrices = {each.weight: None for each in self.network.modules() if isinstance(each, torch.nn.Linear)}
        others = [each for each in self.network.parameters() if each not in matrices]
        adam = torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=0, fused=True)
        self.optimizers = {"muon": BlockMuon([*matrices], self.dtype), "adam": adam}
        self.spans = [(answer, start) for answer in answers for start in answer.starts()]
        return len(self.spans)

    def step(self, examples: Sequence[int], rate: float, noise: torch.Generator) -> float:
        block_size = self.settings.block_size
        cut = [answer.span(start, block_size) for answer, start in (self.spans[index] for index in examples)]
        spans = Spans(*(torch.stack(column).to(self.device) for column in zip(*cut, strict=True)))
        rows = Rows.thinned(block_size, int(torch.randint(MOST_STRIDE, (), generator=noise)), self.device)
        spans = spans._replace(states=spans.states.to(self.dtype))
        has_markov = torch.rand(len(cut), len(rows.roots), generator=noise) >= WITHOUT_MARKOV
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            logits = self.network(spans, rows, self.mask_token, has_markov.to(self.device))
        loss = self._cross_entropy(logits, spans, rows)
        self.network.zero_grad()
        loss.backward()
        clip_gradient(self.network, loss)
        for optimizer in self.optimizers.values():
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
        return loss.item()

    def save(self, folder: Path) -> None:
        parts = self.target_layers, self.settings.block_size, self.mask_token
        save_drafter(folder, self.network, self.model, self.name, *parts)

    def _cross_entropy(self, logits: Tensor, spans: Spans, rows: Rows) -> Tensor:
        """With the target's distribution, as far as the drafter has its tokens."""
        places = rows.roots + rows.depths
        columns = self.network.columns[spans.likely[:, places]]
        chances = spans.chances[:, places] * (columns < len(self.vocab))
        logprobs = logits.log_softmax(2).gather(2, columns.clamp(max=len(self.vocab) - 1))
        return -(chances * logprobs).sum() / chances.sum().clamp(min=1)


def state_sizes(answers: Sequence[Answer]) -> Tensor:
    """The root mean square of each channel. Not in the prompts, as a text's first token has huge states."""
    squares = torch.stack([answer.states[-len(answer.likely) :].float().square().mean(0) for answer in answers]).mean(0)
    return (squares + 1e-3 * squares.median() + 1e-12).sqrt()


def fastest_type(device: torch.device) -> torch.dtype:
    """Of the products. Where bfloat16 is emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    has: Any = getattr(torch.cpu, "get_capabilities", dict)()  # older releases of torch do not say
    return torch.bfloat16 if has.get("avx512_bf16") or has.get("amx_bf16") else torch.float32

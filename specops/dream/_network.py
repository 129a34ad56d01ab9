"""The drafter's network. From a token and the target's feature before it, it predicts the feature after it.

A feature is what the target's head reads. Training and drafting share this code, and differ in how they attend.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from specops._checks import amount, whole_number
from specops.ops.linear import linear
from specops.runtime.admission import admit

HEAD_DIM = 64
ROTARY_BASE = 10_000
NEAR_PAIRS, NEAR_BIAS = 8, 4.5  # of the fastest rotary pairs: with this in q and k, the newest key gets 90%

Attend = Callable[[Tensor, Tensor, Tensor, int], Tensor]  # q, k and v, each [T, heads, HEAD_DIM], and the block


@dataclass(frozen=True)
class Config:
    hidden_size: int  # the target's
    vocab_size: int  # the target's
    heads: int
    kv_heads: int
    mlp_size: int
    window: int = 512  # of its attention, so that long texts show it no distance that it has not met
    cross_attention: bool = True
    image_fraction: float = 0.5

    def __post_init__(self) -> None:
        for name in ("hidden_size", "vocab_size", "heads", "kv_heads", "mlp_size", "window"):
            whole_number(name, getattr(self, name), 1, 2**22)
        amount("image_fraction", self.image_fraction, most=1)
        if not isinstance(self.cross_attention, bool):
            raise ValueError(f"cross_attention must be true or false, got {self.cross_attention!r}")
        if self.heads % self.kv_heads:
            raise ValueError(f"heads must be a multiple of kv_heads={self.kv_heads}, got {self.heads}")

    @staticmethod
    def fitting(model: Any, **options: Any) -> "Config":
        if (runner := admit(model)).architecture.is_recurrent:
            raise ValueError(f"DREAM needs attention in every layer, and {type(model).__name__} has recurrent ones")
        vocabulary, size = len(runner.head.weight), getattr(runner.head, "in_features", runner.head.weight.shape[1])
        heads = max(size // HEAD_DIM, 1)
        group = next(group for group in (4, 3, 2, 1) if heads % group == 0)
        return Config(size, vocabulary, heads, heads // group, 2 * size, **options)


def normalised(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=1e-6)


class Projection(nn.Module):
    def __init__(self, inputs: int, outputs: int, gain: float = 0.5) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, dtype=torch.float32) * gain * inputs**-0.5)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        apply = linear if x.is_cpu and not torch.is_grad_enabled() else functional.linear
        return apply(x, self.weight, self.bias)


def _heads(x: Tensor) -> Tensor:
    return x.view(len(x), -1, HEAD_DIM)


def _rotated(x: Tensor, turns: Tensor) -> Tensor:
    return torch.view_as_real(torch.view_as_complex(x.unflatten(2, (-1, 2))) * turns).flatten(2)


class Block(nn.Module):
    """Attention to the drafter's own earlier rows, and a gated MLP."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        size, self.heads, self.turned = config.hidden_size, config.heads, config.heads + config.kv_heads
        self.qkv = Projection(size, (self.turned + config.kv_heads) * HEAD_DIM)
        self.out = Projection(config.heads * HEAD_DIM, size)
        self.gate_up, self.down = Projection(size, 2 * config.mlp_size), Projection(config.mlp_size, size)

    def forward(self, x: Tensor, turns: Tensor, attend: Attend, index: int) -> Tensor:
        qkv = _heads(self.qkv(normalised(x)))
        qk = _rotated(qkv[:, : self.turned], turns)
        x = x + self.out(attend(qk[:, : self.heads], qk[:, self.heads :], qkv[:, self.turned :], index).flatten(1))
        gate, up = self.gate_up(normalised(x)).chunk(2, 1)
        return x + self.down(functional.silu(gate) * up)


class CrossBlock(nn.Module):
    """Attention to the target's features. It starts out copying the newest, which a short run is slow to discover."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        size, width = config.hidden_size, config.heads * HEAD_DIM
        self.q, self.kv, self.out = Projection(size, width), Projection(size, 2 * width), Projection(width, size)
        with torch.no_grad():
            for bias in (self.q.bias, self.kv.bias[:width]):
                bias.view(-1, HEAD_DIM)[:, : 2 * NEAR_PAIRS : 2] = NEAR_BIAS
            nn.init.eye_(self.kv.weight[width:])
            nn.init.eye_(self.out.weight)

    def forward(self, x: Tensor, features: Tensor, turns: Tensor, attend: Attend, index: int) -> Tensor:
        k, v = _heads(self.kv(features)).chunk(2, 1)
        q = _rotated(_heads(self.q(normalised(x))), turns)
        return x + self.out(attend(q, _rotated(k, turns), v, index).flatten(1))


class Network(nn.Module):
    mean: Tensor  # of each channel of the target's features
    spread: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, size = config, config.hidden_size
        self.first, self.last, self.out = Block(config), Block(config), Projection(size, size, gain=0.1)
        self.cross = CrossBlock(config) if config.cross_attention else None
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("spread", torch.ones(size))

    @staticmethod
    def seeded(config: Config, seed: int) -> "Network":
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(seed)
            return Network(config).float()

    def for_drafting(self) -> "Network":
        """On a CPU, where drafting costs what reading the weights does, a copy with 16-bit matrices."""
        if not self.mean.is_cpu:
            return self
        matrices = [each for each in self.parameters() if each.dim() == 2]
        return copy.deepcopy(self, {id(each): nn.Parameter(each.bfloat16(), False) for each in matrices})

    def forward(self, inputs: Tensor, before: Tensor, positions: Tensor, attend: Attend) -> tuple[Tensor, Tensor]:
        """The predicted features, and the state that is trained on the target's inner layers. All are `[T, H]`.

        `inputs` are the tokens' embeddings in the target, or image features. `before` are the features before them.
        """
        rates = torch.logspace(
            0, 2 / HEAD_DIM - 1, HEAD_DIM // 2, ROTARY_BASE, dtype=torch.float32, device=inputs.device
        )
        turns = torch.exp(1j * (positions[:, None, None] * rates))
        inner = self.first(normalised(inputs), turns, attend, 0)
        if self.cross:
            inner = self.cross(inner, (before - self.mean) / self.spread, turns, attend, 1)
        standard = self.out(normalised(self.last(inner, turns, attend, 2)))
        return torch.addcmul(self.mean, standard, self.spread), inner

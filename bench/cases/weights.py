"""SmolLM2-360M's up-projection at 8 and 4 bits: rounding it, and multiplying by it."""

from dataclasses import dataclass
from functools import partial

import torch

import specops
from bench.case import TINY, Case, Rival, noise
from bench.cases.linear import Linear, in_float32
from bench.rates import Work
from specops.reference import dequantize_weight
from specops.reference.weights import LEVELS, in_groups


@dataclass(frozen=True, kw_only=True)
class QuantizedLinear(Linear):
    bits: int

    tolerance = 0.05  # only ours rounds the rows
    rivals = (Rival("float32 linear", lambda case, x, weight: partial(in_float32, x, dequantize_weight(weight))),)

    def shape(self):
        return f"{self.bits} bits, {super().shape()}"

    def work(self):
        """A dot product of bytes does four multiplications where a float has one."""
        weights = self.sizes[0] * self.sizes[1]
        return Work(read=weights * (self.bits / 8 + 1 / 16), flops=weights * self.requests / 2)

    def inputs(self):
        weight = specops.quantize_weight(noise(*self.sizes, scale=0.03), self.bits)
        return dict(x=torch.randn(self.requests, self.sizes[1]), weight=weight)


def to_nearest(weight, bits):
    """The codes and scales, with no search and unpacked."""
    groups, most = in_groups(weight), 2 ** (bits - 1) - 1
    scales = groups.abs().amax(2, keepdim=True) / most
    return (groups / scales).round().to(torch.int8), scales


@dataclass(frozen=True, kw_only=True)
class QuantizeWeight(Case):
    bits: int

    op = "quantize_weight"
    devices = ("cpu",)
    allowance = 3.0
    matrix, sizes = Linear.matrix, Linear.sizes
    rivals = (
        Rival(
            "to nearest, with no search",
            lambda case, **inputs: partial(to_nearest, **inputs),
            lambda case, job, result: torch.mul(*result).flatten(1),
        ),
    )

    @property
    def tolerance(self):
        return 10 / 2**self.bits

    def shape(self):
        return f"{self.sizes[0]:,} by {self.sizes[1]}, {self.bits} bits"

    def work(self):
        """Each tried scale takes eight operations on a weight."""
        weights = self.sizes[0] * self.sizes[1]
        return Work(read=2 * weights, flops=8 * len(LEVELS[self.bits]) * weights)

    def inputs(self):
        return dict(weight=noise(*self.sizes), bits=self.bits)

    def outcome(self, job, result):
        return dequantize_weight(result)


CASES = [
    QuantizeWeight(model=TINY, bits=8),
    *(QuantizeWeight(bits=bits, main=True) for bits in (8, 4)),
    *(QuantizedLinear(requests=rows, bits=bits, main=rows < 8) for bits in (8, 4) for rows in (1, 4, 8, 16, 64, 512)),
]

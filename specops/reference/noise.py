"""The randomness of the ops, as docs/sampling.md states it. Frozen: a seed's text depends on every constant here."""

import torch
from torch import Tensor

FIXED, ACCEPT, EMIT, DRAFT, REPEAT = range(5)

_BITS_64 = 2**64 - 1
_BITS_32 = 2**32 - 1


def absorb(key: int, word: int) -> int:
    key = (key ^ word) + 0x9E3779B97F4A7C15 & _BITS_64
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 & _BITS_64
    key = (key ^ key >> 27) * 0x94D049BB133111EB & _BITS_64
    return key ^ key >> 31


def stream_key(seed: int, position: int, purpose: int, node: int) -> int:
    return absorb(absorb(absorb(0, seed), position), purpose << 32 | node & _BITS_32)


def uniform(key: int) -> float:
    return (key >> 11) / 2**53


def token_bits(key: int, tokens: Tensor) -> Tensor:
    bits = (tokens ^ key & _BITS_32) * 0x9E3779B1 & _BITS_32
    bits = (bits ^ bits >> 16) * 0x85EBCA6B & _BITS_32
    bits = ((bits ^ bits >> 13) + (key >> 32)) * 0xC2B2AE35 & _BITS_32
    return (bits ^ bits >> 16) * 0x27D4EB2F & _BITS_32


def gumbel(key: int, tokens: Tensor) -> Tensor:
    tail = ((token_bits(key, tokens).double() + 0.5) / 2**32).clamp(max=1 - 2**-24)
    return -torch.log(-torch.log1p(-tail))

"""The unwritten results that fake kernels return, on the device of `like`."""

import torch
from torch import Tensor


def floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def int32s(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.int32)


def int64s(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.int64)


def scan_result(like: Tensor, slots: Tensor, newest: int) -> Tensor:
    """Shaped as `like`, or with `newest` rows a request."""
    return like.new_empty((slots.shape[0] * newest if newest else like.shape[0], *like.shape[1:]))


def verify_results(cu_nodes: Tensor, max_len: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    like, count = cu_nodes, cu_nodes.shape[0] - 1
    return int64s(like, count, max_len), int32s(like, count, max_len), int32s(like, count), int32s(like, count)

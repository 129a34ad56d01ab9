"""Copies between the host and the model's device. `torch.tensor(..., device=...)` and `tolist` each wait for a GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def send(values: Sequence[Any] | Tensor, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Numbers or a host tensor on the device, without waiting for it."""
    on_host = torch.as_tensor(values, dtype=dtype, device="cpu")
    return (on_host.pin_memory() if device.type == "cuda" else on_host).to(device, non_blocking=True)


def start_receiving(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Host copies, which may be read only after the next `receive`."""
    return [tensor.to("cpu", non_blocking=True) for tensor in tensors]


def receive(*tensors: Tensor) -> list[Any]:
    """Each as a list, for one wait."""
    earlier = start_receiving(tensors[:-1])
    last = tensors[-1].tolist()
    return [*map(Tensor.tolist, earlier), last]

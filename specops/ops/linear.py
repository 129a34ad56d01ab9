import torch
from torch import Tensor

from specops._library import ops


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` on the CPU, in float32, reading 16-bit weights in place. Tuned for 1 to 64 rows.

    Args:
        x: float32 `[..., K]`.
        weight: `[N, K]` of any float type. Either stride may be the one that is 1.
        bias: `[N]`.

    Returns:
        float32 `[..., N]`.
    """
    return ops.linear.default(x, weight, bias)


@torch.library.register_fake("specops::linear")
def _linear_fake(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))

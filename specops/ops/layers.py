"""The two halves of a Llama-like layer, around its attention. A GPU has cuBLAS and `_triton/layer.py` instead."""

from torch import Tensor

from specops.ops._results import floats
from specops.ops._table import op_from_fake


@op_from_fake()
def _before_attention(
    x: Tensor, cos: Tensor, sin: Tensor, norm: Tensor, eps: float, query: Tensor, key: Tensor, value: Tensor,
    query_bias: Tensor | None, key_bias: Tensor | None, value_bias: Tensor | None, query_norm: Tensor | None,
    key_norm: Tensor | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The rotated queries and keys, and the values, each `[T, heads, D]`."""
    dim = cos.shape[1]
    return tuple(floats(x, x.shape[0], weight.shape[0] // dim, dim) for weight in (query, key, value))


@op_from_fake()
def _after_attention(
    x: Tensor, attended: Tensor | None, norm: Tensor, eps: float, output: Tensor, gate: Tensor, up: Tensor,
    down: Tensor, has_mlp: bool = True,
) -> Tensor:  # fmt: skip
    """`x` plus the projection of `attended`, and then plus the MLP's output."""
    return floats(x, *x.shape)


@op_from_fake()
def _experts_after_attention(
    x: Tensor, attended: Tensor | None, norm: Tensor, eps: float, output: Tensor, router: Tensor, gate_up: Tensor,
    down: Tensor, choices: int, renormalize: bool, scale: float, has_mlp: bool = True,
) -> Tensor:  # fmt: skip
    """The same where the MLP is a router and its experts. What each half adds to `x` is multiplied by `scale`."""
    return floats(x, *x.shape)

from torch import Tensor

from specops.ops._results import floats
from specops.ops._table import op_from_fake


@op_from_fake()
def expert_linear(x: Tensor, weight: Tensor, experts: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` by each expert that a token chose, on the CPU. A chosen expert is read once, and no other is read.

    Args:
        x: float32 `[T, K]`; or `[T, C, K]`, with a row for each choice.
        weight: `[E, N, K]` of any float type. The stride that is 1 may be along `N` or along `K`.
        experts: `[T, C]`, each from 0 to `E - 1`.
        bias: `[E, N]`.

    Returns:
        float32 `[T, C, N]`.
    """
    return floats(x, *experts.shape, weight.shape[1])

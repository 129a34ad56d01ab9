from torch import Tensor

from specops.ops._results import floats
from specops.ops._table import op_from_fake


@op_from_fake()
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` on the CPU, in float32, reading 16-bit weights in place. Tuned for 1 to 64 rows.

    Args:
        x: float32 `[..., K]`.
        weight: `[N, K]` of any float type. Either stride may be the one that is 1. Or a result of
            `quantize_weight`: `x` is then rounded to 8 bits in groups, and a row's result depends on that row alone.
        bias: `[N]`.

    Returns:
        float32 `[..., N]`.
    """
    return floats(x, *x.shape[:-1], weight.shape[0])

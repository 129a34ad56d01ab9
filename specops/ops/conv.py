from collections.abc import Sequence

from torch import Tensor

from specops.ops._results import scan_result
from specops.ops._table import op_from_fake


@op_from_fake(triton="conv.plan")
def conv_tree_scan(
    state: Tensor, slots: Tensor, x: Tensor, weight: Tensor, cu_nodes: Tensor, mask: Tensor | None = None, *,
    bias: Tensor | None = None, silu: bool = False, fresh: Tensor | None = None, newest: int = 0,
    chain: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """A causal convolution of each channel, along each node's own path. The result has the shape and type of `x`.

    Args:
        state: `[S, C, W - 1]`, the inputs before the trees, oldest first. It is not changed.
        x: `[T, C]`.
        weight, bias: `[C, W]`, its last tap on the node itself, and `[C]`. `W` is up to 16.
        slots: `[B]`. A request where it is negative gives zeros.
        cu_nodes: `[B + 1]`.
        mask: `tree_mask`'s. None is a chain of any length, as in a prefill.
        fresh: `[B]`, bool or integers. Where it is set, the state starts from zero, whatever the slot holds.
        newest: if above 0, the result has only the last `newest` nodes of each request, in `B * newest` rows.
        chain: `[B]`, bool or integers. Where it is set, the request is a chain of any length, whatever its mask.
    """
    return scan_result(x, slots, newest)


@op_from_fake(writes=["state"])
def conv_commit(
    state: Sequence[Tensor], slots: Tensor, x: Sequence[Tensor], cu_nodes: Tensor, path: Tensor | None, lengths: Tensor,
    *, dst_slots: Tensor | None = None, fresh: Tensor | None = None, chain: Tensor | None = None,
) -> None:  # fmt: skip
    """Shifts the inputs along `path[b, :lengths[b]]` into every layer's state.

    Each list has one tensor a layer, as `conv_tree_scan` took it, and all layers have one shape.

    Args:
        path, lengths: `[B, max_len]` and `[B]`, from `verify`. A `path` of None is a chain.
        dst_slots: `[B]`. The result goes there, and `slots` keep what they hold.
        chain: `[B]`. Where it is set, the first `lengths[b]` nodes are taken, however many, whatever the path.
    """

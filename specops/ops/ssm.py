from collections.abc import Sequence

from torch import Tensor

from specops.ops._results import scan_result
from specops.ops._table import op_from_fake


@op_from_fake(triton="recurrent.plan_ssm")
def ssm_tree_scan(
    state: Tensor, slots: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, cu_nodes: Tensor,
    mask: Tensor | None = None, *, D: Tensor | None = None, z: Tensor | None = None, dt_bias: Tensor | None = None,
    dt_softplus: bool = False, dt_min: float | None = None, dt_max: float | None = None, fresh: Tensor | None = None,
    newest: int = 0, chain: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Each node's output of a Mamba layer, as if its own path had been decoded from `state[slots[b]]`.

    With `d = dt + dt_bias`, through softplus if asked and then clamped: `h = exp(d A) h + d x Bᵀ`, and
    `y = (h C + D x) silu(z)`. The state is not changed. The result has the shape and type of `x`.

    Args:
        state: `[S, H, P, N]`, `N` up to 256.
        x, z: `[T, H, P]`.
        B, C: `[T, G, N]`. Head `h` reads group `h // (H / G)`.
        dt, A, D, dt_bias: for Mamba-2, `[T, H]`, then `[H]`. For Mamba-1, `[T, H, P]`, `[H, P, N]`, then `[H, P]`.
        slots: `[B]`. A request where it is negative gives zeros.
        cu_nodes: `[B + 1]`.
        mask: `tree_mask`'s. None is a chain of any length, as in a prefill.
        fresh: `[B]`, bool or integers. Where it is set, the state starts from zero, whatever the slot holds.
        newest: if above 0, the result has only the last `newest` nodes of each request, in `B * newest` rows.
        chain: `[B]`, bool or integers. Where it is set, the request is a chain of any length, whatever its mask.
    """
    return scan_result(x, slots, newest)


@op_from_fake(writes=["state"])
def ssm_commit(
    state: Sequence[Tensor], slots: Tensor, x: Sequence[Tensor], dt: Sequence[Tensor], A: Sequence[Tensor],
    B: Sequence[Tensor], cu_nodes: Tensor, path: Tensor | None, lengths: Tensor, *,
    dt_bias: Sequence[Tensor] | None = None, dt_softplus: bool = False, dst_slots: Tensor | None = None,
    dt_min: float | None = None, dt_max: float | None = None, fresh: Tensor | None = None, chain: Tensor | None = None,
) -> None:  # fmt: skip
    """Advances every layer's state along `path[b, :lengths[b]]`, by the plain recurrence in float32.

    Each list has one tensor a layer, as `ssm_tree_scan` took it, and all layers have one shape.

    Args:
        path, lengths: `[B, max_len]` and `[B]`, from `verify`. A `path` of None is a chain.
        dst_slots: `[B]`. The result goes there, and `slots` keep what they hold.
        chain: `[B]`. Where it is set, the first `lengths[b]` nodes are taken, however many, whatever the path.
    """


@op_from_fake(triton="recurrent.plan_ssm", writes=["state"])
def ssm_commit_scan(
    state: Tensor, slots: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, cu_nodes: Tensor,
    mask: Tensor | None, last_x: Tensor, last_dt: Tensor, last_B: Tensor, last_starts: Tensor, path: Tensor | None,
    lengths: Tensor, *, D: Tensor | None = None, z: Tensor | None = None, dt_bias: Tensor | None = None,
    dt_softplus: bool = False, dt_min: float | None = None, dt_max: float | None = None, fresh: Tensor | None = None,
    newest: int = 0, chain: Tensor | None = None, last_chain: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`ssm_commit` of the last step and then `ssm_tree_scan` of this one, in one pass over one layer's state.

    Args:
        last_x, last_dt, last_B: the last step's inputs.
        last_starts: `[B]`, each request's first row in them. While the batch stays the same, its `cu_nodes[:-1]`.
        path, lengths: what `verify` gave for that step. A request that has just joined has length 0.
        last_chain: the commit's `chain`.
    """
    return scan_result(x, slots, newest)

from collections.abc import Sequence

from torch import Tensor

from specops.ops._results import scan_result
from specops.ops._table import op_from_fake


@op_from_fake(triton="recurrent.plan_delta")
def delta_tree_scan(
    state: Tensor, slots: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_nodes: Tensor,
    mask: Tensor | None = None, *, scale: float | None = None, qk_l2norm: bool = False, A_log: Tensor | None = None,
    dt_bias: Tensor | None = None, beta_sigmoid: bool = False, fresh: Tensor | None = None, newest: int = 0,
    chain: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Each node's output of a delta-rule layer, as if its own path had been decoded from `state[slots[b]]`.

    `h = h exp(g)`, then `h += beta (v - h k) kᵀ`, and `y = scale h q`. The state is not changed. The result has the
    shape and type of `v`.

    Args:
        state: `[S, Hv, Dv, Dk]`, `Dk` up to 256.
        q, k: `[T, Hk, Dk]`. With `qk_l2norm`, each is divided by `sqrt(Σx² + 1e-6)`.
        v, beta: `[T, Hv, Dv]` and `[T, Hv]`. With `beta_sigmoid`, `beta` goes through a sigmoid.
        g: the log-decay: `[T, Hv]` for Gated DeltaNet, or `[T, Hv, Dk]` for KDA.
        A_log, dt_bias: `[Hv]`, and shaped as a row of `g`. The log-decay is then `-exp(A_log) softplus(g + dt_bias)`.
        scale: `Dk ** -0.5` by default.
        slots: `[B]`. A request where it is negative gives zeros.
        cu_nodes: `[B + 1]`.
        mask: `tree_mask`'s. None is a chain of any length, as in a prefill.
        fresh: `[B]`, bool or integers. Where it is set, the state starts from zero, whatever the slot holds.
        newest: if above 0, the result has only the last `newest` nodes of each request, in `B * newest` rows.
        chain: `[B]`, bool or integers. Where it is set, the request is a chain of any length, whatever its mask.
    """
    return scan_result(v, slots, newest)


@op_from_fake(writes=["state"])
def delta_commit(
    state: Sequence[Tensor], slots: Tensor, k: Sequence[Tensor], v: Sequence[Tensor], g: Sequence[Tensor],
    beta: Sequence[Tensor], cu_nodes: Tensor, path: Tensor | None, lengths: Tensor, *, qk_l2norm: bool = False,
    dst_slots: Tensor | None = None, A_log: Sequence[Tensor] | None = None, dt_bias: Sequence[Tensor] | None = None,
    beta_sigmoid: bool = False, fresh: Tensor | None = None, chain: Tensor | None = None,
) -> None:  # fmt: skip
    """Advances every layer's state along `path[b, :lengths[b]]`, by the plain recurrence in float32.

    Each list has one tensor a layer, as `delta_tree_scan` took it, and all layers have one shape.

    Args:
        path, lengths: `[B, max_len]` and `[B]`, from `verify`. A `path` of None is a chain.
        dst_slots: `[B]`. The result goes there, and `slots` keep what they hold.
        chain: `[B]`. Where it is set, the first `lengths[b]` nodes are taken, however many, whatever the path.
    """


@op_from_fake(triton="recurrent.plan_delta", writes=["state"])
def delta_commit_scan(
    state: Tensor, slots: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_nodes: Tensor,
    mask: Tensor | None, last_k: Tensor, last_v: Tensor, last_g: Tensor, last_beta: Tensor, last_starts: Tensor,
    path: Tensor | None, lengths: Tensor, *, scale: float | None = None, qk_l2norm: bool = False,
    A_log: Tensor | None = None, dt_bias: Tensor | None = None, beta_sigmoid: bool = False, fresh: Tensor | None = None,
    newest: int = 0, chain: Tensor | None = None, last_chain: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`delta_commit` of the last step and then `delta_tree_scan` of this one, in one pass over one layer's state.

    Args:
        last_k, last_v, last_g, last_beta: the last step's inputs.
        last_starts: `[B]`, each request's first row in them. While the batch stays the same, its `cu_nodes[:-1]`.
        path, lengths: what `verify` gave for that step. A request that has just joined has length 0.
        last_chain: the commit's `chain`.
    """
    return scan_result(v, slots, newest)

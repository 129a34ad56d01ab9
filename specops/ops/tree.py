from torch import Tensor

from specops.ops._results import int32s
from specops.ops._table import op_from_fake


@op_from_fake()
def tree_mask(
    parents: Tensor, cu_nodes: Tensor, max_nodes: int, *, chain: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each node's ancestors as bits, and its depth.

    Args:
        parents: `[T]`. Request-local, each below its own node's index; -1 hangs a node on the prefix.
        cu_nodes: `[B + 1]`. Request `b` owns rows `cu_nodes[b] : cu_nodes[b + 1]`.
        max_nodes: the most nodes in a request, up to 4,096.
        chain: `[B]`, bool or integers. Where it is set, the request is a chain of any length: its parents are not
            read, its depths count up from 0, and its mask is empty.

    Returns:
        `mask`, int32 `[T, ceil(max_nodes / 32)]`: bit `j % 32` of word `j // 32` says that node `j` is this node or
        an ancestor. `depth`, int32 `[T]`: 0 on the prefix; -1, with an empty mask, at or under an invalid node.
    """
    rows = parents.shape[0]
    return int32s(parents, rows, (max_nodes + 31) // 32), int32s(parents, rows)


@op_from_fake()
def gather_path(values: Tensor, cu_nodes: Tensor, path: Tensor, lengths: Tensor) -> Tensor:
    """The rows of any per-node tensor along the accepted paths, bit for bit.

    Args:
        values: `[T, ...]`, of any type and strides, with up to four dimensions.
        cu_nodes: `[B + 1]`.
        path, lengths: as `verify` gave them.

    Returns:
        `[B, max_len, ...]`: entry `[b, k]` is the row of node `path[b, k]`, or zeros from `lengths[b]` on.
    """
    return values.new_empty((*path.shape, *values.shape[1:]))

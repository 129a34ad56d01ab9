"""Translations between the engines' formats and ours, each in one launch. `specops.adapters` calls them."""

from torch import Tensor

from specops.ops._results import int32s, int64s
from specops.ops._table import op_from_fake


@op_from_fake(fills=["tree_mask", "positions", "retrive_index", "retrive_next_token", "retrive_next_sibling"])
def _build_tree_kernel_efficient(
    parent_list: Tensor, selected_index: Tensor, verified_seq_len: Tensor, topk: int, depth: int, draft_token_num: int,
    tree_mask_mode: int, *, tree_mask: Tensor, positions: Tensor, retrive_index: Tensor, retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
) -> None:  # fmt: skip
    """SGLang's tree builder."""


@op_from_fake()
def _from_siblings(first_child: Tensor, next_sibling: Tensor) -> tuple[Tensor, Tensor]:
    """`parents` and `cu_nodes`."""
    return int32s(first_child, first_child.numel()), int32s(first_child, first_child.shape[0] + 1)


@op_from_fake()
def _sglang_results(tokens: Tensor, path: Tensor, lengths: Tensor, nodes: int) -> Tensor:
    """`predict[B * nodes]`, `accept_index[B, max_len]` and `accept_lens[B]`, one after another."""
    return int32s(tokens, tokens.shape[0] * (nodes + tokens.shape[1] + 1))


@op_from_fake()
def _vllm_chains(cu_num_logits: Tensor, pos: Tensor) -> tuple[Tensor, Tensor]:
    """`parents`, which are left unset past the last request, and each root's position."""
    return int32s(pos, pos.shape[0]), int64s(pos, cu_num_logits.shape[0] - 1)


@op_from_fake()
def _vllm_results(tokens: Tensor, lengths: Tensor, status: Tensor) -> tuple[Tensor, Tensor]:
    """`sampled` and `num_sampled`."""
    return int64s(tokens, *tokens.shape), int32s(tokens, tokens.shape[0])

"""Our tree builder, and `verify` on the raw logits in the place of SGLang's softmax, filters and verifiers."""

import sys
from typing import Any

import torch
from sglang.kernels.ops.speculative import spec_tree
from sglang.srt import runtime_context
from sglang.srt.layers import dp_attention
from sglang.srt.platforms import current_platform
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.speculative import eagle_utils, spec_utils
from torch import Tensor

from specops._library import ops
from specops.adapters.plugins import SGLANG
from specops.adapters.plugins._plugin import decline_if
from specops.adapters.sglang import build_tree_kernel_efficient
from specops.ops.verify import verify


def install() -> None:
    SGLANG.check_platform(current_platform)
    if "--use-ray" in sys.argv:
        SGLANG.refuse("under --use-ray, its workers load no plugins")
    replaced = (spec_tree, "build_tree_kernel_efficient_func", _build_tree), (eagle_utils, "_tree_accept", _tree_accept)
    hooks = {f"{module.__name__}.{name}": SGLANG.in_place_of(module, name, ours) for module, name, ours in replaced}
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)
    SGLANG.announce("the tree builder, and the softmax, filters and verifiers of _tree_accept")


def _build_tree(
    parent_list: Tensor,
    top_scores_index: Tensor,
    seq_lens: Tensor,
    tree_mask: Tensor,
    positions: Tensor,
    retrieve_index: Tensor,
    retrieve_next_token: Tensor,
    retrieve_next_sibling: Tensor,
    topk: int,
    spec_steps: int,
    num_verify_tokens: int,
    tree_mask_mode: int,
) -> None:
    build_tree_kernel_efficient(
        parent_list, top_scores_index, seq_lens, tree_mask, positions, retrieve_index, retrieve_next_token,
        retrieve_next_sibling, topk, spec_steps, num_verify_tokens, tree_mask_mode,
    )  # fmt: skip


def _tree_accept(
    *,
    verify_input: Any,
    batch: Any,
    logits_output: Any,
    next_token_logits: Tensor,
    vocab_shard: Any,
    sampling_info: Any,
    candidates: Tensor,
    uno_target_max_top_k: int | None,
    watermark: bool,
    simulated_acc_len: Tensor | None,
    simulated_acc_len_rng: torch.Generator | None,
    sparse_bonus_argmax: bool,
    local_keys: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    decline_if(
        sharded_logits=vocab_shard is not None,
        a_watermark=watermark,
        simulated_acceptance=spec_utils.SIMULATE_ACC_LEN > 0,
    )
    (requests, nodes), max_len = candidates.shape, verify_input.max_tree_depth
    is_sampled = not sampling_info.facts.all_greedy
    options = _drafts(verify_input) | _controls(sampling_info, batch.seq_lens) if is_sampled else {}
    parents, cu_nodes = ops._from_siblings.default(verify_input.retrieve_next_token, verify_input.retrieve_next_sibling)
    tokens, path, lengths, _ = verify(next_token_logits, candidates.flatten(), parents, cu_nodes, max_len, **options)
    results = ops._sglang_results.default(tokens, path, lengths, nodes)
    if is_sampled:  # each rank has drawn seeds of its own
        parallel = runtime_context.get_parallel()
        group = parallel.attn_tp_group if dp_attention.is_dp_attention_enabled() else parallel.tp_group
        if group.world_size > 1:
            group.broadcast(results, src=0)
    predict, accept_index, accept_lens = results.split([requests * nodes, requests * max_len, requests])
    return predict, accept_lens, accept_index.view(requests, max_len)


def _drafts(verify_input: Any) -> dict[str, Any]:
    """By default SGLang treats its drafts as fixed."""
    spec = runtime_context.get_spec()
    if not spec.speculative_use_rejection_sampling:
        thresholds = spec.speculative_accept_threshold_single, spec.speculative_accept_threshold_acc
        decline_if(acceptance_thresholds=thresholds != (1, 1))
        return {}
    rule = "traversal" if spec.speculative_use_block_verification else "token"
    return {"drawn": "with_replacement", "rule": rule, "draft_probs": verify_input.draft_probs}


def _controls(sampling_info: Any, positions: Tensor) -> dict[str, Any]:
    """In SGLang's graphs, a filter that is not needed has no values."""
    facts, seeds = sampling_info.facts, sampling_info.sampling_seeds
    return {
        "temperature": sampling_info.temperatures.view(-1),
        "seeds": torch.randint_like(positions, 2**62, dtype=torch.int64) if seeds is None else seeds,
        "positions": positions,
        "top_k": sampling_info.top_ks if facts.need_top_k else None,
        "top_p": sampling_info.top_ps if facts.need_top_p else None,
        "min_p": sampling_info.min_ps if facts.need_min_p else None,
        "filter_order": "sglang",
    }

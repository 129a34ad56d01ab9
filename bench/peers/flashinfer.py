"""Written for FlashInfer 0.7.8. Its MLA kernels take no tree mask, so they are not here."""

import math
from functools import partial

import torch
from torch.nn.functional import pad

from bench.case import Rival, seen_by
from bench.cases.attention import PAGE_SIZE
from bench.cases.lm_head import sliced_head


def workspace():
    """Enough for either kernel's split sums. XQA wants it zeroed."""
    return torch.zeros(512 << 20, dtype=torch.uint8)


def bind_prefill(case, q, k_cache, v_cache, block_table, prefix_lens, cu_nodes, mask):
    """The plan, which packs the mask, is not timed: a step's layers share it."""
    from flashinfer import BatchPrefillWithPagedKVCacheWrapper

    scratch, model = workspace(), case.model
    page_counts = -(-(prefix_lens + case.nodes) // PAGE_SIZE)
    page_starts = pad(page_counts.cumsum(0), (1, 0)).int()
    pages = block_table[torch.arange(case.pages_each) < page_counts[:, None]]
    last_page_lens = (prefix_lens + case.nodes - 1) % PAGE_SIZE + 1
    trees = zip(seen_by(mask, case.nodes).split(case.nodes), prefix_lens.tolist(), strict=True)
    sees = torch.cat([pad(tree, (prefix, 0), value=True).flatten() for tree, prefix in trees])
    with torch.device("cpu"):  # the default that its host code expects
        wrapper = BatchPrefillWithPagedKVCacheWrapper(scratch, "NHD")
        wrapper.plan(
            *(cu_nodes, page_starts, pages, last_page_lens),
            *(model.heads, model.kv_heads, model.key_dim, PAGE_SIZE),
            custom_mask=sees if case.nodes > 1 else None,  # a mask rules out its faster back ends
            q_data_type=q.dtype,
        )
    return partial(lambda q, caches: wrapper.run(q, caches), q, (k_cache, v_cache))


def bind_xqa(case, q, k_cache, v_cache, block_table, prefix_lens, mask, **_):
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    scratch = workspace()

    def attend(q, caches, block_table, lengths, mask):
        return xqa_batch_decode_with_kv_cache(
            *(q, caches, scratch, block_table, lengths, case.prefix + case.nodes),
            bmm1_scale=case.model.key_dim**-0.5,
            q_len_per_req=case.nodes,
            mask=mask,
        )

    halves = mask.view(torch.uint16).unflatten(0, (case.requests, -1)) if case.nodes > 1 else None
    return partial(attend, q, (k_cache, v_cache), block_table, (prefix_lens + case.nodes).view(torch.uint32), halves)


def fits_prefill(case):
    return not case.model.is_mla and not case.is_local


def fits_xqa(case):
    return fits_prefill(case) and case.model.key_dim <= 256 and torch.cuda.get_device_capability()[0] in (9, 10, 12)


def bind_chain_sampling(case, logits, tokens, draft_probs, temperature, **_):
    from flashinfer import chain_speculative_sampling, softmax

    def sample(logits, temperature, draft_probs, drafts, counters):
        target_probs = softmax(logits, temperature).unflatten(0, (case.requests, -1))
        # Given no seed, it would read the generator's state while the graph is captured.
        return chain_speculative_sampling(draft_probs, drafts, target_probs, *counters, seed=1, offset=0)[0]

    draft_probs = draft_probs.unflatten(0, (case.requests, -1))[:, :-1].float().contiguous()
    drafts = tokens.view(case.requests, -1)[:, 1:].int().contiguous()
    counters = [torch.zeros(case.requests, dtype=torch.int32) for _ in range(2)]
    return partial(sample, logits, temperature.repeat_interleave(case.nodes), draft_probs, drafts, counters)


def bind_top_k(case, k, **inputs):
    """It is spared sorting the best, which a drafter does not need."""
    from flashinfer import top_k

    def best(hidden, sliced, ids):
        logprobs, places = top_k(torch.nn.functional.linear(hidden, sliced).log_softmax(-1, dtype=torch.float32), k)
        return logprobs, ids[places]

    return partial(best, *sliced_head(torch.bfloat16, **inputs))


def bind_merge(case, outs, lses):
    """Its lse is in base 2, and its parts lie side by side."""
    from flashinfer import merge_states

    return partial(merge_states, torch.stack(outs, 1), torch.stack(lses, 1) / math.log(2))


def natural_lse(case, job, result):
    return result[0], result[1] * math.log(2)


def by_rows(case, job, out):
    return out.view(case.rows, case.model.heads, -1)


def emitted_counts(case, job, tokens):
    return (tokens >= 0).sum(1)


def sorted_logprobs(case, job, result):
    return result[0].sort(descending=True).values


RIVALS = (
    ("tree_attention", Rival("FlashInfer prefill", bind_prefill, applies=fits_prefill)),
    ("tree_attention", Rival("FlashInfer XQA", bind_xqa, by_rows, fits_xqa)),
    ("merge_attention", Rival("FlashInfer merge_states", bind_merge, natural_lse)),
    ("verify", Rival("FlashInfer chain sampler", bind_chain_sampling, emitted_counts, lambda case: case.is_chain)),
    ("lm_head_topk", Rival("cuBLAS, FlashInfer top_k", bind_top_k, sorted_logprobs)),
)

"""Written for vLLM 0.36, which has no trees."""

from functools import partial
from types import SimpleNamespace

import torch

from bench.case import Rival
from bench.cases.kv_cache import as_words, slots_of


def bind_cache(case, k, v, k_cache, v_cache, block_table, **_):
    from vllm._custom_ops import concat_and_cache_mla, reshape_and_cache_flash

    slots, scale = slots_of(case, block_table, range(case.nodes)), torch.ones(())
    if case.model.is_mla:
        latent, rotary = (part.contiguous() for part in k[:, 0].tensor_split([case.model.value_dim], 1))
        return partial(concat_and_cache_mla, latent, rotary, k_cache[:, :, 0], slots, "auto", scale)
    return partial(reshape_and_cache_flash, k, v, k_cache, v_cache, slots, "auto", scale, scale)


def cached_words(case, job, result):
    return list(map(as_words, job.args[2 : 3 if case.model.is_mla else 4]))


def bind_rejection(case, logits, tokens, cu_nodes, draft_probs, temperature, seeds, positions, **_):
    """It takes tempered logits, and the case's temperature is 1."""
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

    def sample(logits, draft_logits, *batch):
        cache = SimpleNamespace(values=draft_logits, row_mapping=None)  # all that it reads of a DraftLogitsCache
        return rejection_sample(logits, cache, *batch, num_speculative_steps=case.nodes - 1)

    draft_logits = draft_probs.unflatten(0, (case.requests, -1))[:, :-1].log().contiguous()
    slots = torch.arange(case.requests, dtype=torch.int32)
    owners, depths = slots.repeat_interleave(case.nodes), torch.arange(case.rows, dtype=torch.int32) % case.nodes
    batch = tokens.int(), cu_nodes, positions[owners] + depths, slots, owners, depths, temperature, seeds
    return partial(sample, logits, draft_logits, *batch)


def emitted_counts(case, job, result):
    return result[1]


RIVALS = (
    ("kv_append", Rival("vLLM cache write", bind_cache, cached_words)),
    ("verify", Rival("vLLM rejection_sample", bind_rejection, emitted_counts, lambda case: case.is_chain)),
)

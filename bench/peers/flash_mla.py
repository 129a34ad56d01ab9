"""Written for FlashMLA 1.0. Its dense decoding takes only chains and pages of 64, and runs only on Hopper."""

from functools import partial

import torch

from bench.case import Rival
from bench.cases.attention import LatentAttention


def bind_decode(case, q, k_cache, block_table, prefix_lens, **_):
    """The schedule is made by the first call, and so is not timed: a step's layers share it."""
    from flash_mla import flash_mla_with_kvcache, get_mla_metadata

    schedule, _ = get_mla_metadata()

    def attend(*tensors):
        return flash_mla_with_kvcache(*tensors, case.model.value_dim, schedule, causal=True)[0]

    return partial(attend, q.unflatten(0, (case.requests, -1)), k_cache, block_table, prefix_lens + case.nodes)


def by_rows(case, job, out):
    return out.flatten(0, 1)


def fits(case):
    return isinstance(case, LatentAttention) and case.is_chain and torch.cuda.get_device_capability() == (9, 0)


RIVALS = (("tree_attention", Rival("FlashMLA", bind_decode, by_rows, fits)),)

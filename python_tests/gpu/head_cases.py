"""The calls of lm_head_topk that are compiled ahead of time."""

import torch

FLOAT8 = torch.float8_e4m3fn

COMPILED = {
    "head, 10 queries": dict(queries=10, listed=False),
    "head, 32 queries": dict(queries=32, everything=True),
    "head, 64 queries": dict(queries=64, listed=False),
    "head, 64 queries, mapped": dict(queries=64, everything=True, allowed=None, seeds=None, bias=None, scale=None),
    "head, 64 queries, all options": dict(queries=64, k=64, everything=True),
    "head, 64 queries, sampled": dict(queries=64, k=64, everything=True, allowed=None),
    "head, small": dict(queries=64, candidates=4096, depth=576, everything=True),
    "head, by query": dict(queries=64, by_query=True, candidates=1024),
    "head, int8": dict(stored=torch.int8, dtype=torch.float16, everything=True),
    "head, float8": dict(queries=64, stored=FLOAT8, everything=True),
    "head, float8, wide": dict(queries=64, stored=FLOAT8, everything=True, allowed=None, seeds=None, positions=None),
    "head, float32 queries": dict(queries=64, dtype=torch.float32, stored=torch.bfloat16, everything=True),
    "head, unaligned": dict(queries=64, depth=1001, everything=True),
}


def launches(
    arch, queries=10, candidates=32768, depth=4096, k=10, dtype=torch.bfloat16, stored=None, by_query=False,
    everything=False, listed=True, **changes,
):  # fmt: skip
    from specops._triton.launching import Chip
    from specops._triton.lm_head import plan

    ids, by_row = torch.empty(queries, dtype=torch.int64), torch.empty(64)
    options = dict(
        token_ids=by_row.long(), bias=by_row, scale=by_row, allowed=torch.empty(queries, 2, dtype=torch.int32),
        temperature=ids.float(), seeds=ids, positions=ids, entropy=ids.float(), noise=torch.empty(queries, k),
    )  # fmt: skip
    rows = torch.empty(*[queries] * by_query, candidates, dtype=torch.int64) if listed else None
    hidden = torch.empty(queries, depth, dtype=dtype)
    weight = torch.empty(64 if listed else candidates, depth, dtype=stored or dtype)
    return plan(Chip(arch, 132), hidden, weight, k, rows=rows, **options | changes if everything else {})[1]

"""The calls of tree_attention that are compiled ahead of time."""

import torch

from python_tests.gpu.compiling import indices

FLOAT8 = torch.float8_e4m3fn

EVERYTHING = dict(page_size=3, window=99, softcap=9.0, sinks=True, scales=True)  # the options that cost registers
LOCAL = dict(window=0, windows=torch.empty(32, dtype=torch.int64), keep_first=4)
MLA = dict(dims=(576, 512), heads=(16, 1), mla=True)

# Every row of the launcher's tile table, at its most rows.
COMPILED = {
    "decode": dict(nodes=1),
    "prefill": dict(nodes=512, masked=False, dtype=torch.float16),
    "8 nodes": dict(nodes=8, **EVERYTHING),
    "16 nodes": dict(nodes=16, **EVERYTHING),
    "32 nodes": EVERYTHING,
    "beside prefills": dict(flagged=True, **EVERYTHING),
    "narrow": dict(dims=(64, 64), heads=(15, 5), flagged=True, **EVERYTHING | LOCAL),
    "float8, 8 nodes": dict(nodes=8, stored=FLOAT8, **EVERYTHING),
    "float8": dict(stored=FLOAT8, **EVERYTHING),
    "wide, 4 nodes": dict(nodes=4, dims=(256, 256), **EVERYTHING),
    "wide": dict(dims=(256, 256), **EVERYTHING),
    "mla": MLA,
    "mla, 1 node": dict(**MLA, nodes=1),
    "mla, float8": dict(**MLA, stored=FLOAT8, scales=True),
    "widest": dict(dims=(576, 512), heads=(16, 1)),
    "unaligned": dict(dims=(100, 100), **EVERYTHING),
    "float32, narrow": dict(dims=(64, 64), dtype=torch.float32, **EVERYTHING),
    "float32": dict(dtype=torch.float32, **EVERYTHING),
    "float32, mla": dict(**MLA, dtype=torch.float32),
}


def launches(
    arch, requests=1, nodes=32, prefix=4096, heads=(32, 8), dims=(128, 128), page_size=16, dtype=torch.bfloat16,
    stored=None, masked=True, mla=False, sinks=False, scales=False, flagged=False, indices=indices, **options,
):  # fmt: skip
    from specops._triton.attention import plan
    from specops._triton.launching import Chip

    k_cache, v_cache = (torch.empty(2, page_size, heads[1], dim, dtype=stored or dtype) for dim in dims)
    rows, scale = requests * nodes, torch.empty(heads[1]) if scales else None
    return plan(
        Chip(arch, 132), torch.empty(rows, heads[0], dims[0], dtype=dtype),
        k_cache, k_cache[..., : dims[1]] if mla else v_cache,
        indices(requests, (prefix + nodes) // page_size + 1), indices(requests), indices(requests + 1),
        indices(rows, -(-nodes // 32)) if masked else None,
        sinks=torch.empty(heads[0]) if sinks else None, k_scale=scale, v_scale=scale,
        chain=indices(requests, dtype=torch.bool) if flagged else None, **options,
    )[1]  # fmt: skip

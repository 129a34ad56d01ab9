"""The calls of tree_attention that are compiled ahead of time."""

import torch

from python_tests.gpu.compiling import indices

FLOAT8 = torch.float8_e4m3fn

EVERYTHING = dict(page_size=3, softcap=9.0, sinks=True, scales=True, flagged=True)  # the options that cost registers
MLA = dict(dims=(576, 512), heads=(16, 1), mla=True)

COMPILED = {
    "16 nodes": dict(nodes=16),
    "64 nodes": dict(requests=8, nodes=64),
    "narrow": dict(nodes=4, dims=(80, 64), heads=(15, 5), windows=torch.empty(4, dtype=torch.int64), **EVERYTHING),
    "float8": dict(stored=FLOAT8, dtype=torch.float16, **EVERYTHING),
    "wide": dict(dims=(256, 256), **EVERYTHING),
    "mla": MLA,
    "mla, float8": dict(**MLA, stored=FLOAT8, **EVERYTHING),
    "widest": dict(dims=(576, 512), heads=(16, 1)),
    "unaligned": dict(dims=(100, 100), **EVERYTHING),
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

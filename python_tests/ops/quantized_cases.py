"""The two-plane cache's entries in the lists that all ops share."""

import math

import torch

from specops.reference.quantized import quantize

OPS = ["kv_quantize", "quantized_attention"]

SCHEMAS = [
    "kv_quantize(Tensor k_cache, Tensor v_cache, Tensor(a!) planes, Tensor block_table, Tensor targets) -> ()",
    "quantized_attention(Tensor q, Tensor planes, Tensor plane_table, Tensor page_counts, Tensor cu_nodes, *, "
    "int bits=8, float? scale=None, float softcap=0.0) -> (Tensor out, Tensor lse)",
]

_PLANES, _TABLE = torch.zeros(3, 2, 1312, dtype=torch.int32), torch.tensor([[0, 1], [3, 0]])
REFUSALS = [
    ("kv_quantize", dict(k_cache=torch.zeros(3, 96, 2, 24)), "k_cache must have a multiple of 16 values a head, got"),
    ("kv_quantize", dict(k_cache=torch.zeros(1, 1, 2, 272)), "k_cache must have from 16 to 256 values a head, got 272"),
    ("kv_quantize", dict(v_cache=torch.zeros(3, 96, 2, 32)), "v_cache must have shape [pages=3, page_size=96, Hkv=2,"),
    ("kv_quantize", dict(planes=_PLANES[..., :800]), "planes must have 66 D + 256 = 1312 words a head, got 800"),
    ("kv_quantize", dict(planes=_PLANES[:1].expand(3, -1, -1)), "planes is written, so it must not be expanded"),
    ("kv_quantize", dict(block_table=_TABLE[:, :1]), "block_table must have shape [N, ceil(128 / page_size)=2], got"),
    ("kv_quantize", dict(block_table=_TABLE), "block_table[1, 0] must be one of the cache's 3 pages, got 3"),
    ("kv_quantize", dict(targets=torch.tensor([0, 3])), "targets must be below the planes' 3 pages, got 3 at 1"),
    ("kv_quantize", dict(targets=torch.tensor([1, 1])), "targets must not repeat a page, got 1 twice"),
    ("quantized_attention", dict(bits=2), "bits must be 4 or 8, got 2"),
    ("quantized_attention", dict(planes=_PLANES[..., :800]), "planes must have 66 D + 256 = 1312 words a head, got"),
    ("quantized_attention", dict(q=torch.zeros(5, 3, 16)), "q must have a multiple of the planes' 2 heads, got 3"),
    ("quantized_attention", dict(plane_table=_TABLE), "plane_table[1, 0] must be one of the planes' 3 pages, got 3"),
    ("quantized_attention", dict(page_counts=torch.full((5,), 3)), "page_counts must be at most plane_table's 2 col"),
    ("quantized_attention", dict(softcap=-1.0), "softcap must be finite and 0 (none) or more, got -1"),
    ("quantized_attention", dict(scale=math.nan), "scale must be finite"),
]

# Every row of the launcher's tile table, at its most rows.
COMPILED = {
    "planes, 4 bits": dict(nodes=1, bits=4),
    "planes, 5 nodes": dict(nodes=5),
    "planes, float16": dict(dtype=torch.float16),
    "planes, 8 nodes": dict(nodes=8, softcap=9.0),
    "planes, 32 nodes": dict(softcap=9.0),
    "planes, wide": dict(dim=256, dtype=torch.float16),
    "planes, float32, narrow": dict(dim=64, dtype=torch.float32),
    "planes, float32": dict(dim=96, dtype=torch.float32, bits=4),
    "planes, float32, wide": dict(dim=256, dtype=torch.float32),
}


def examples(dtype):
    k_cache, v_cache = torch.randn(2, 3, 96, 2, 16).to(dtype)
    planes, table = quantize(*torch.randn(2, 3, 128, 2, 16)), torch.tensor([[2, 0], [1, 2]], dtype=torch.int32)
    return {
        "kv_quantize": dict(
            k_cache=k_cache.clone(), v_cache=v_cache.clone(), planes=planes.clone(), block_table=table.clone(),
            targets=torch.tensor([2, 0]),
        ),
        "quantized_attention": dict(
            q=torch.randn(5, 4, 16).to(dtype), planes=planes, plane_table=table,
            page_counts=torch.tensor([1, 2, 2, 1, 1]), cu_nodes=torch.tensor([0, 3, 5]), bits=8, scale=0.3,
            softcap=20.0,
        ),
    }  # fmt: skip


def launches(arch, nodes=32, dim=128, dtype=torch.bfloat16, unaligned=False, **options):
    """Of attention, and then of quantising."""
    from specops._triton.launching import Chip
    from specops._triton.quantized import plan_attention, plan_quantize
    from specops.quantized import empty_planes

    chip, planes, ids = Chip(arch, 132), empty_planes(2, 8, dim), torch.empty(nodes + 256, dtype=torch.int32)
    q, cache = torch.empty(nodes, 32, dim, dtype=dtype), torch.empty(8, 16, 8, dim, dtype=dtype)
    if unaligned:
        q, planes = (torch.nn.functional.pad(each, (1, 0))[..., 1:] for each in (q, planes))
    attend = plan_attention(chip, q, planes, ids[None], ids[:nodes], ids[:2], **options)[1]
    return attend + plan_quantize(chip, cache, cache, planes, ids[None, :8], ids[:1])[1]

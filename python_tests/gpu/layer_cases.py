"""The kernels of a fused layer: their references and valid calls. Run as a module, it compiles them for each chip."""

import json

import torch
from torch.nn.functional import linear, rms_norm, silu

from python_tests.gpu.compiling import compiled, resources
from specops import reference

COMPILED = {
    "Llama-3 8B": dict(splits=4),
    "Qwen3, with a group of 5": dict(width=5120, inner=17408, group=5, head_norms=True),
    "odd sizes, no rotary": dict(width=16380, inner=1001, group=71, dim=22, is_rotary=False, dtype=torch.float32),
}


def plan_norm(x, addend, weight, eps):
    total = x if addend is None else (x + addend.sum(0)).to(x.dtype)
    normed = rms_norm(total.float(), weight.shape, weight.float(), eps).to(x.dtype)
    return normed if addend is None else (total, normed)


def plan_rotation(q, k, v, q_norm, k_norm, eps, cos, sin, *caches_and_batch):
    def rotated(heads, norm):
        heads = heads.float() if norm is None else rms_norm(heads.float(), norm.shape, norm.float(), eps)
        first, second = heads.chunk(2, -1)
        return heads if cos is None else heads * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    q, k, v = (each.float().sum(0) for each in (q, k, v))
    q, k, v = (each.to(caches_and_batch[0].dtype) for each in (rotated(q, q_norm), rotated(k, k_norm), v))
    reference.kv_append(k, v, *caches_and_batch)
    return q, k


def plan_swiglu(gate, up):
    return (silu(gate.float()) * up).to(gate.dtype)


def plan_products(x, weights, biases=(None,)):
    """In one split."""
    pairs = zip(weights, biases, strict=True)
    return tuple(
        linear(x.float(), weight.float(), bias if bias is None else bias.float())[None] for weight, bias in pairs
    )


def plan_gated(x, gate, up):
    return plan_swiglu(*plan_products(x, [gate, up], [None, None]))[0].to(x.dtype)


PLANNERS = plan_norm, plan_rotation, plan_swiglu, plan_products, plan_gated
REFERENCES = {f"layer.{each.__name__}": each for each in PLANNERS}


def calls(
    nodes=(32,), prefixes=(70,), spare=0, width=4096, inner=14336, kv_heads=8, group=4, dim=128, page=64,
    head_norms=False, is_rotary=True, dtype=torch.bfloat16, splits=1,
):  # fmt: skip
    """Each planner and its arguments. The caches hold NaN, and a request's pages lie anywhere in them."""
    rows, columns = sum(nodes) + spare, (max(prefixes) + max(nodes)) // page + 1

    def noise(*shape):
        return torch.randn(shape).to(dtype)

    def parts(*shape):
        return noise(1, *shape) if splits == 1 else torch.randn(splits, *shape)

    caches = torch.full((2, len(nodes) * columns, kv_heads, page, dim), torch.nan, dtype=dtype).transpose(2, 3)
    table = torch.randperm(len(nodes) * columns).int().view(len(nodes), columns)
    batch = table, torch.tensor(prefixes), torch.tensor([0, *nodes]).cumsum(0)
    heads = [parts(rows, count, dim) for count in (kv_heads * group, kv_heads, kv_heads)]
    norms = [noise(dim) if head_norms else None for _ in range(2)]
    tables = [noise(rows, dim) if is_rotary else None for _ in range(2)]
    return [
        ("layer.plan_norm", (noise(rows, width), None, noise(width), 0.1)),
        ("layer.plan_norm", (noise(rows, width), parts(rows, width), noise(width), 0.1)),
        ("layer.plan_rotation", (*heads, *norms, 0.1, *tables, *map(torch.clone, caches), *batch)),
        ("layer.plan_swiglu", (40 * noise(rows, inner), noise(rows, inner))),
    ]


def products(rows=32, depth=4096, widths=(4096, 1024, 1024), inner=14336, dtype=torch.bfloat16, make=torch.randn):
    """The same, for the matrix products."""
    x, weights = make(rows, depth, dtype=dtype), [make(width, depth, dtype=dtype) for width in (*widths, inner, inner)]
    return [
        ("layer.plan_products", (x, weights[:1])),
        ("layer.plan_products", (x, weights[:-2], [make(width, dtype=dtype) for width in widths])),
        ("layer.plan_gated", (x / depth**0.5, *weights[-2:])),
    ]


if __name__ == "__main__":
    from specops._triton.launching import Chip, find_planner

    for arch, name in [*((arch, "Llama-3 8B") for arch in (80, 100, 120)), *((90, name) for name in COMPILED)]:
        for planner, arguments in calls(**COMPILED[name]):
            [launch] = find_planner(planner)(Chip(arch, 132), *arguments)[1]
            kernel = compiled(launch, arch)
            found = resources(kernel) | {"16-byte loads": "ld.global.v4" in kernel.asm["ptx"]}
            print(json.dumps([arch, name, planner, found]))
    for rows in (1, 64):
        for planner, arguments in products(rows, make=torch.empty)[1:]:
            [launch] = find_planner(planner)(Chip(90, 132), *arguments)[1]
            print(json.dumps([90, "products", planner, resources(compiled(launch, 90))]))

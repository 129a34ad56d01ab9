"""attention_mass's entries in the lists that all ops share."""

import torch

import specops

SCHEMA = (
    "attention_mass(Tensor q, Tensor k_cache, Tensor lse, Tensor block_table, Tensor prefix_lens, Tensor cu_nodes, "
    "Tensor? mask=None, *, int block=1, Tensor? weights=None, bool by_head=False, float? scale=None, int window=0, "
    "float softcap=0., Tensor? sinks=None, Tensor? k_scale=None, Tensor? chain=None, int keep_first=0, "
    "Tensor? windows=None) -> (Tensor mass, Tensor entropy)"
)
REFUSALS = [
    ("attention_mass", change, message)
    for change, message in [
        (dict(block=0), "block must be from 1 to 1073741824, got 0"),
        (dict(lse=torch.zeros(5, 2)), "lse must have shape [T=5, Hq=4], got [5, 2]"),
        (dict(lse=torch.zeros(5, 4).half()), "lse must be float32, got float16"),
        (dict(weights=torch.ones(2)), "weights must have shape [T=5], got [2]"),
        (dict(block_table=torch.zeros(1, 1).int().expand(2, 2**28 + 1)), "block_table must cover at most 1073741824"),
        (dict(window=3), "windows takes the place of window, which must then be 0, got 3"),
    ]
]

# For python_tests.gpu.compiling: every row of the launcher's tile table, at its most rows.
EVERYTHING = dict(page_size=3, block=3, window=99, keep_first=4, softcap=9.0, options=True)
COMPILED = {
    "mass, decode": dict(nodes=1),
    "mass, 32 nodes": EVERYTHING,
    "mass, float8": dict(nodes=8, stored=torch.float8_e4m3fn, **EVERYTHING),
    "mass, wide": dict(dim=256),
    "mass, mla": dict(dim=576, heads=(16, 1)),
    "mass, unaligned": dict(dim=100),
    "mass, float32": dict(dtype=torch.float32),
    "mass, float32, mla": dict(dim=576, heads=(16, 1), dtype=torch.float32),
}


def after(attention, **options):
    """The arguments of the call that follows one of tree_attention."""
    shared = {name: value for name, value in attention.items() if name not in ("v_cache", "v_scale")}
    return dict(shared, lse=specops.tree_attention(**attention)[1], **options)


def example(attention):
    windowed = attention | dict(window=0, keep_first=1, windows=torch.tensor([3, 0, 2, 4, 1]))
    return after(windowed, block=3, weights=torch.tensor([1, 0, 0.5, 2, 1]), by_head=True)


def launches(
    arch, requests=1, nodes=32, prefix=4096, heads=(32, 8), dim=128, page_size=16, dtype=torch.bfloat16, stored=None,
    options=False, indices=lambda *shape: torch.empty(shape, dtype=torch.int32), block=16, **more,
):  # fmt: skip
    from specops._triton.launching import Chip
    from specops._triton.mass import plan

    rows = requests * nodes
    tensors = dict(
        weights=torch.empty(rows), sinks=torch.empty(heads[0]), k_scale=torch.empty(heads[1]), chain=indices(requests)
    )
    return plan(
        Chip(arch, 132), torch.empty(rows, heads[0], dim, dtype=dtype),
        torch.empty(2, page_size, heads[1], dim, dtype=stored or dtype), torch.empty(rows, heads[0]),
        indices(requests, (prefix + nodes) // page_size + 1), indices(requests), indices(requests + 1),
        indices(rows, -(-nodes // 32)), block=block, **tensors if options else {}, **more,
    )[1]  # fmt: skip

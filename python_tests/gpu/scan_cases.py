"""The calls of the scans that are compiled ahead of time."""

import torch

from python_tests.gpu.compiling import indices

# Real layers' sizes: heads, groups, and the state's rows and columns.
SCAN_SIZES = {
    "mamba1": (1, 1, 5120, 16),
    "mamba2": (64, 8, 64, 128),
    "gdn": (32, 16, 128, 128),
    "kda": (32, 32, 128, 128),
    "conv": (1, 1, 8192, 3),
}
COMPILED = {
    f"{kind}, {name}": dict(kind=kind, **options)
    for kind in SCAN_SIZES
    for name, options in {
        "32 nodes": dict(),
        "fused": dict(fused=True),
        "beside prefills": dict(fused=True, flagged=True),
        "200 nodes": dict(nodes=200),
        "300 nodes": dict(nodes=300),
        "decode": dict(nodes=1, masked=False, fused=True),
        "prefill": dict(nodes=512, masked=False),
        "float16": dict(dtype=torch.float16, stored=torch.float16),
        "float32": dict(dtype=torch.float32),
        "tiny": dict(nodes=40, flagged=True, fused=True, sizes=(4, 2, 5, 3)),
        "widest": dict(nodes=512, masked=False, fused=True, dtype=torch.float32, sizes=(2, 1, 256, 256)),
    }.items()
    if (kind, name) != ("conv", "widest")
} | {"conv, 16 taps": dict(kind="conv", sizes=(1, 1, 8192, 15))}


def launches(
    arch, kind, requests=32, nodes=32, masked=True, fused=False, dtype=torch.bfloat16, stored=None, sizes=None,
    flagged=False, indices=indices,
):  # fmt: skip
    from python_tests.ops.recurrent_cases import COMMITTED, Layer
    from specops._library import TRITON_PLANNERS, ops
    from specops._triton.launching import Chip, find_planner

    layer = Layer(kind, 1, sizes or SCAN_SIZES[kind], dtype, stored)
    layer = layer.changed(nodes=lambda row: row.new_empty(requests * nodes, *row.shape[1:]))
    ids, op = indices(requests + 1), f"{layer.family}_tree_scan"
    mask = indices(requests * nodes, -(-nodes // 32)) if masked else None
    arguments = layer.arguments(slots=ids[:-1], cu_nodes=ids, mask=mask, fresh=indices(requests, dtype=torch.bool))
    args = [arguments.pop(each.name) for each in getattr(ops, op).default._schema.arguments if not each.kwarg_only]
    arguments["chain"] = flags = arguments["fresh"] if flagged else None
    if fused and kind != "conv":
        arguments["last_chain"] = flags
        args += [*map(layer.nodes.get, COMMITTED[layer.family]), ids[:-1], indices(requests, 8), ids[:-1]]
    return find_planner(TRITON_PLANNERS[op])(Chip(arch, 132), *args, **arguments)[1]

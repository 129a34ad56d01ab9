"""`python -m python_tests.gpu.warmed`: prints, as JSON, what Triton compiles in `specops.warm_up` and after it."""

import json

import torch

import specops
from python_tests.gpu.driver import on_gpu, pretending
from python_tests.ops.recurrent_cases import Layer


def call(op, **arguments):
    on_gpu(op, **arguments)()


def step(requests, device="cpu"):
    """Trees of 8 nodes through a hybrid model, and a drafter's level of 3."""
    with torch.device(device):
        rows, ids = 8 * requests, torch.arange(requests + 1, dtype=torch.int32)
        mask, cache = specops.tree_mask(torch.arange(rows) % 8 - 1, 8 * ids, 8)[0], torch.zeros(1, 16, 2, 64).half()
        paged = dict(
            k_cache=cache, v_cache=cache + 1, block_table=torch.zeros(requests, 512).int(), prefix_lens=ids[1:]
        )
        q = torch.zeros(rows, 9, 64).half()[:, 1:]
        call("tree_attention", q=q, **paged, cu_nodes=8 * ids, mask=mask, windows=mask[:, 0], keep_first=4)
        keys = {name: value for name, value in paged.items() if name != "v_cache"}
        lse = torch.zeros(rows, 8)
        call("attention_mass", q=q, **keys, lse=lse, cu_nodes=8 * ids, mask=mask, block=16, weights=lse[:, 0])
        call(
            "tree_attention_out", q=q[: 3 * requests], **paged, cu_nodes=3 * ids, mask=None, out=[q[: 3 * requests] + 1]
        )
        call(
            "lm_head_topk",
            hidden=q[: 3 * requests, 0],
            weight=torch.zeros(4096, 64).half(),
            k=3,
            rows=torch.arange(4096),
        )
        planes, table = specops.quantized.empty_planes(1, 2, 64).zero_(), paged["block_table"]
        call("kv_quantize", k_cache=cache, v_cache=cache, planes=planes, block_table=table[:, :8], targets=-ids[1:])
        call("quantized_attention", q=q, planes=planes, plane_table=table, page_counts=mask[:, 0], cu_nodes=8 * ids)
        for kind in ("gdn", "conv"):
            layer = Layer(kind, rows, (2, 1, 16, 19), torch.float16)
            trees = dict(slots=ids[1:] * 0, cu_nodes=8 * ids, mask=mask, chain=ids[1:] % 2)
            call(f"{layer.family}_tree_scan", **layer.arguments(**trees))


def compilations(run):
    before = compiler.call_count
    return run(), compiler.call_count - before


if __name__ == "__main__":
    sizes = [1, 2, 3, 8, 24, 100]
    with pretending() as compiler:
        _, alone = compilations(lambda: step(2))
        ready, warming = compilations(lambda: specops.warm_up(lambda: step(2), sizes, requests=2))
        _, later = compilations(lambda: [step(size) for size in sizes])
    print(json.dumps(dict(alone=alone, warming=warming, ready=ready, later=later)))

"""`python -m python_tests.gpu.specialisations`: prints, as JSON, how often each op would compile over a few steps."""

import functools
import json

import torch
from triton.backends.compiler import GPUTarget

from python_tests.gpu import attention_cases, head_cases, scan_cases
from python_tests.gpu.compiling import bound
from python_tests.ops import loss_cases, mass_cases


def sliced(offset, stride, *shape, dtype=torch.int32):
    """As cut from an engine's larger buffer."""
    return torch.empty(shape[0] * stride + 512, dtype=dtype).as_strided(shape, (stride, 1)[: len(shape)], offset)


def compilations(plans):
    return len({str([bound(launch, GPUTarget("cuda", 90, 32))[1:] for launch in plan]) for plan in plans})


if __name__ == "__main__":
    steps = [
        dict(requests=requests, indices=functools.partial(sliced, offset, stride))
        for requests, offset, stride in [(1, 0, 1), (16, 1, 16), (3, 3, 5)]
    ]
    plans = {
        kind: [scan_cases.launches(90, kind, fused=True, sizes=(2, 1, 16, 19), **step) for step in steps]
        for kind in ("mamba1", "mamba2", "gdn", "conv")
    }
    plans["head"] = [
        head_cases.launches(90, queries, 512, k=k, everything=True) for queries, k in [(1, 1), (2, 16), (16, 3)]
    ]
    plans["attention"] = [attention_cases.launches(90, prefix=64, **step) for step in steps]
    growing = [dict(nodes=nodes, prefix=0, masked=False) for nodes in (1, 5, 9, 300)]  # prefills, and then trees
    growing += [dict(nodes=2**depth, prefix=4**depth, window=depth % 2 * 99) for depth in range(8)]
    for name, model in [("growing", {}), ("growing mla", attention_cases.MLA)]:
        plans[name] = [[launch] for step in growing for launch in attention_cases.launches(90, **step, **model)]
    plans["mass"] = [mass_cases.launches(90, prefix=64, **step) for step in steps]
    plans["loss"] = [loss_cases.launches(90, "top_k", rows, 512, k=k) for rows, k in [(1, 1), (16, 16), (3, 5)]]
    print(json.dumps({name: compilations(each) for name, each in plans.items()}))

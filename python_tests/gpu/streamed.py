"""`python -m python_tests.gpu.streamed`: prints, as JSON, what Triton compiles before a stream's first token and after.

Each Triton call goes through the real launcher to a driver that only takes notes, and its values come from the CPU.
"""

import itertools
import json
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode

import specops
from python_tests.decoding.models import prompts, tiny
from python_tests.gpu.driver import GPU_KERNELS, pretending
from python_tests.gpu.layer_cases import REFERENCES
from specops._library import TRITON_PLANNERS
from specops._triton import launching
from specops.runtime import admission, fused, graphs


class AlsoOnGpu(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.name().removeprefix("specops::") in TRITON_PLANNERS:
            function.redispatch(GPU_KERNELS, *args, **kwargs or {})
        return function(*args, **kwargs or {})


def launch(planner, *arguments, own=launching.launch):
    own(planner, *arguments)
    return REFERENCES[planner](*arguments)


class Capturer:
    """Only the launches matter here, so a replay leaves the results of the capture."""

    def __init__(self, device):
        pass

    def capture(self, function):
        return mock.Mock(), function()


class Varied(specops.Drafter):
    sizes = itertools.cycle([0, 70, 3, 15, 40, 1, 31, 7])

    def propose(self, requests):
        size = next(self.sizes)
        return [specops.Draft([7] * size, [node // 2 - 1 for node in range(size)])] * len(requests)


def counts(compiler, model, drafter):
    decoder = specops.Decoder(model, drafter)
    requests = decoder.admit(prompts(3, 70, 9, 1, 4), 14, temperature=0.5, seed=0)
    for request, room in zip(requests, (14, 2, 3, 4, 5), strict=True):
        request.room = room
    next(stream := decoder.run(requests))
    before = compiler.call_count
    list(stream)
    assert not decoder.graphs.eager, decoder.graphs.eager
    return dict(before=before, after=compiler.call_count - before, captures=decoder.graphs.captures)


if __name__ == "__main__":
    with (
        mock.patch.multiple(graphs, DEVICES=["cpu"], Capturer=Capturer),
        mock.patch.dict(fused.BODIES, cpu=fused.GpuBody),
        mock.patch.object(launching, "launch", launch),
        mock.patch.object(admission, "_is_float32", lambda runner: False),
        pretending() as compiler,
        AlsoOnGpu(),
    ):
        llama, small = (tiny(head_dim=dim, initializer_range=0.05).half() for dim in (64, 32))
        for model, drafter in (
            (llama, Varied()),
            (tiny("bamba"), Varied()),
            (llama, specops.ModelDrafter(small, width=8)),
        ):
            print(json.dumps(counts(compiler, model, drafter)))

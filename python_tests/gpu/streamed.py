"""`python -m python_tests.gpu.streamed`: prints, as JSON, what Triton compiles before a stream's first token and after.

Each Triton call goes through the real launcher to a driver that only takes notes, and its values come from the CPU.
"""

import itertools
import json
import pathlib
import tempfile
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode

import specops
from python_tests.decoding.models import prompts, tiny
from python_tests.gpu.driver import GPU_KERNELS, pretending
from python_tests.gpu.layer_cases import REFERENCES
from python_tests.published import blocks, serial_models
from specops import drafters
from specops._library import TRITON_PLANNERS
from specops._triton import launching
from specops.drafters.published import passes
from specops.dream import DreamDrafter
from specops.runtime import admission, fused, graphs
from specops.runtime.cache import Cache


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
    decoder, longest = specops.Decoder(model, drafter), 35 if hasattr(drafter, "skipped") else 12
    lengths = zip((longest, 2, 3, 4, 5), (0, 0.5, 0, 0.5, 0), strict=True)
    sampling = [specops.SamplingParams(temperature, max_tokens=most) for most, temperature in lengths]
    next(stream := decoder.stream(prompts(3, 70, 9, 1, 4), None, sampling, seed=0))
    before = compiler.call_count
    list(stream)
    assert not decoder.graphs.eager, decoder.graphs.eager
    late = [call.args[0].fn.__name__ for call in compiler.call_args_list[before:]]
    return dict(drafter=type(drafter).__name__, before=before, late=late, captures=decoder.graphs.captures)


if __name__ == "__main__":
    with (
        mock.patch.multiple(graphs, DEVICES=["cpu"], Capturer=Capturer, PATIENCE=2),
        mock.patch.object(passes, "Capturer", Capturer),
        mock.patch.dict(fused.BODIES, cpu=fused.GpuBody),
        mock.patch.object(launching, "launch", launch),
        mock.patch.object(admission, "_is_float32", lambda runner: False),
        mock.patch.object(Cache, "_empty", lambda *given, own=Cache._empty: own(*given).zero_()),  # as no replay writes
        pretending() as compiler,
        AlsoOnGpu(),
        tempfile.TemporaryDirectory() as folder,
    ):
        # Each has a width of its own, so that none finds its kernels compiled for another.
        models = (
            tiny(hidden_size=size, num_attention_heads=2 * at, head_dim=64, num_hidden_layers=3, initializer_range=0.05)
            for at, size in enumerate(range(64, 999, 64), 1)
        )
        small = tiny(head_dim=32, initializer_range=0.05).half()
        print(json.dumps(counts(compiler, tiny("bamba"), Varied())))
        print(json.dumps(counts(compiler, next(models).half(), Varied())))
        graphs.ROWS = (8, 64, 128)  # the target's sizes have been shown
        for make in (
            lambda model: specops.ModelDrafter(small, width=8, vocab=range(20)),
            lambda model: drafters.recent_keys(model, 8, keep_first=2),
            lambda model: drafters.attended_keys(model, 8),
            lambda model: drafters.dynamic_exit(model, depth=2),
            lambda model: drafters.searched_layers(model, 0.5, depth=2, trials=1),
            lambda model: drafters.staged(small, None, depth=2),
            lambda model: DreamDrafter(model),
            lambda model: specops.load_drafter(blocks.saved(pathlib.Path(folder), model), model),
        ):
            print(json.dumps(counts(compiler, model := next(models).half(), make(model))))
        model, source, _ = serial_models.eagle3(pathlib.Path(folder))
        print(json.dumps(counts(compiler, model, specops.load_drafter(source, model, width=20, depth=2))))

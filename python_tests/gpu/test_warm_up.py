from unittest import mock

import pytest
import torch

import specops
from specops.ops._table import triton_watcher


def test_no_listed_size_compiles_afterwards(newest_triton):
    [counts] = newest_triton.run("python_tests.gpu.warmed")
    assert counts["later"] == 0
    assert counts["warming"] > 0
    assert counts["ready"] == counts["alone"] + counts["warming"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_graphs_of_other_sizes_compile_nothing():
    import triton

    from python_tests.gpu.warmed import step

    assert specops.warm_up(lambda: step(1, "cuda"), [3, 100]) > 0
    with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", side_effect=AssertionError("compiled")):
        for size in (3, 100):
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                step(size, "cuda")


def test_on_the_cpu_the_step_runs_once_and_nothing_is_compiled():
    step = mock.Mock()
    assert specops.warm_up(step, range(1, 9)) == 0
    step.assert_called_once_with()


def test_a_step_that_fails_leaves_later_calls_alone():
    with pytest.raises(ZeroDivisionError):
        specops.warm_up(lambda: 1 / 0, [1])
    assert triton_watcher.get() is None


@pytest.mark.parametrize(("sizes", "requests"), [([0], 1), ([2.0], 1), ([65537], 1), (range(1, 10**12), 1), ([1], 0)])
def test_bad_sizes_are_refused_before_the_step_runs(sizes, requests):
    with pytest.raises(ValueError, match="must be from 1 to 65536, got"):
        specops.warm_up(pytest.fail, sizes, requests=requests)

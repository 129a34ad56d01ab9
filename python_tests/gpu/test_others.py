"""What the compiler makes of the other Triton ops, and how often it is asked."""

import pytest

from python_tests.gpu.tritons import SHARED_KB, TENSOR_MEMORY
from python_tests.ops import loss_cases, mass_cases, quantized_cases


@pytest.mark.parametrize("arch", SHARED_KB)
def test_the_mass_kernels_fit(triton, arch):
    names = [name for name in mass_cases.COMPILED if arch != 89 or "float8" in name]
    for name, kernels in triton.compile(mass_cases, arch, names).items():
        assert not [k for k in kernels if k["stack"] or k["shared"] > SHARED_KB[arch] * 1024], name
        assert all(k["tensor memory"] <= TENSOR_MEMORY for k in kernels), name
        assert kernels[0]["tensor cores"], name
        assert kernels[0]["asynchronous loads"] or name in ("mass, unaligned", "mass, float32, mla"), name


@pytest.mark.parametrize("arch", [80, 90, 100])
def test_the_two_plane_kernels_fit(triton, arch):
    for name, (attend, *others) in triton.compile(quantized_cases, arch, quantized_cases.COMPILED).items():
        assert not [k for k in (attend, *others) if k["stack"] or k["shared"] > SHARED_KB[arch] * 1024], name
        assert attend["tensor cores"] and attend["asynchronous loads"] and attend["rounds scores"], name
        assert attend["tensor memory"] <= TENSOR_MEMORY, name


@pytest.mark.parametrize("arch", [80, 90, 100])
def test_the_loss_kernels_fit(triton, arch):
    # Unaligned rows are compiled for one chip only, to keep the test short.
    names = [name for name in loss_cases.COMPILED if arch == 90 or "unaligned" not in name]
    for name, kernels in triton.compile(loss_cases, arch, names).items():
        assert len(kernels) == 2 and not [k for k in kernels if k["stack"] or k["shared"] > 1024], name


def test_what_changes_between_steps_compiles_nothing_new(triton):
    [counts] = triton.run("python_tests.gpu.specialisations")
    assert counts == dict.fromkeys(["mamba1", "mamba2", "gdn", "conv", "head", "attention", "mass", "loss"], 1)

"""What the compiler makes of the other Triton ops, and how often it is asked."""

import pytest

from python_tests.ops import loss_cases


@pytest.mark.parametrize("arch", [80, 90, 100])
def test_the_loss_kernels_fit(triton, arch):
    # Unaligned rows are compiled for one chip only, to keep the test short.
    names = [name for name in loss_cases.COMPILED if arch == 90 or "unaligned" not in name]
    for name, kernels in triton.compile(loss_cases, arch, names).items():
        assert len(kernels) == 2 and not [k for k in kernels if k["stack"] or k["shared"] > 1024], name


def test_what_changes_between_steps_compiles_nothing_new(triton):
    [counts] = triton.run("python_tests.gpu.specialisations")
    # A request that grows from its prefill on needs two sizes of tile, or MLA's one, and the merge.
    assert (counts.pop("growing"), counts.pop("growing mla")) == (3, 2)
    assert counts == dict.fromkeys(["mamba1", "mamba2", "gdn", "conv", "head", "attention", "mass", "loss"], 1)

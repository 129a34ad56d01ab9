"""What the build would compile. Nothing is compiled here."""

import re

import pytest

from csrc import build_plan

FAKE_NVCC = "#!/bin/sh\necho sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120\n"


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """Gives the ninja file for some variables, on a machine with nvcc, ccache and the GPUs given."""

    def tool(name, text):
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)

    def plan(gpus="", **variables):
        tool("nvidia-smi", f"#!/bin/sh\nprintf '{gpus}'\n")
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        build_plan.build_op_library(tmp_path / "build")
        return plans[-1]

    (tmp_path / "bin").mkdir()
    tool("nvcc", FAKE_NVCC)
    tool("ccache", "")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    for name in ("CUDA_HOME", "TORCH_CUDA_ARCH_LIST", "SPECOPS_CUDA", "SPECOPS_NATIVE", "SPECOPS_OPS_LIBRARY"):
        monkeypatch.delenv(name, raising=False)
    plans = []
    monkeypatch.setattr(build_plan.Plan, "link", lambda self, *_: plans.append("\n".join(self.lines)))
    return plan


def targets(text):
    return set(re.findall(r",code=(\w+)", text))


def isas(text):
    return set(re.findall(r"-DSPECOPS_ISA=(\w+)", text))


def test_by_default_it_builds_for_every_gpu_and_instruction_set_through_ccache(planned):
    text = planned(gpus="9.0")
    assert targets(text) == {"sm_80", "sm_90", "sm_100", "sm_120", "compute_90"}
    assert isas(text) == set(build_plan.native_isas())
    assert set(re.findall(r"(?m)^  line = (\S+)", text)) == {"ccache"}


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("9.0", "sm_90"),
        ("9.0a;8.6", "sm_86 sm_90"),
        ("7.5 8.0+PTX", "sm_80 compute_80"),
        ("Hopper", "sm_90 compute_90"),
        ("8.9, 12.0f ", "sm_89 sm_120"),
    ],
)
def test_torchs_list_of_architectures_is_followed(planned, listed, expected):
    assert targets(planned(TORCH_CUDA_ARCH_LIST=listed)) == set(expected.split())


@pytest.mark.parametrize(("listed", "cause"), [("sm_90", "has 'sm_90'"), ("7.5", "sm_80 or later"), ("13.0", "sm_130")])
def test_a_list_that_cannot_be_built_is_refused(planned, listed, cause):
    with pytest.raises(SystemExit, match=cause):
        planned(TORCH_CUDA_ARCH_LIST=listed)


@pytest.mark.parametrize(("gpus", "expected"), [("", set()), ("9.0\\n9.0\\n", {"sm_90"})])
def test_a_native_build_has_only_what_this_machine_runs(planned, gpus, expected):
    text = planned(gpus, SPECOPS_NATIVE="1", TORCH_CUDA_ARCH_LIST="8.0")
    assert targets(text) == expected
    assert ("cuda.cu" in text) == bool(expected)
    assert isas(text) == {build_plan.best_isa()}


def test_a_library_built_beforehand_is_taken_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECOPS_OPS_LIBRARY", str(tmp_path / "_ops.so"))
    assert build_plan.build_op_library(tmp_path / "build") == tmp_path / "_ops.so"
    assert not list(tmp_path.iterdir())

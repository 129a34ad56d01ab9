from types import SimpleNamespace

import pytest
import torch

from python_tests.gpu.tritons import needs_triton
from specops._library import TRITON_PLANNERS

pytestmark = needs_triton


def test_a_repeated_call_launches_what_its_planner_would(triton):
    [compared] = triton.run("python_tests.gpu.repeated")
    assert set(compared) > set(TRITON_PLANNERS)


def test_a_view_into_an_argument_is_not_taken_for_a_workspace():
    from specops._triton.recipes import Recipe, Step

    given = torch.ones(8)
    with pytest.raises(AssertionError, match="starts inside an argument"):
        Recipe([given.data_ptr()], None, [Step(print, (given[4:],))], given.device)


@pytest.mark.parametrize(("hip", "major", "name"), [("6.4", 9, "AMD Instinct MI210"), (None, 7, "Tesla T4")])
def test_other_gpus_are_refused_by_name(monkeypatch, hip, major, name):
    from specops._triton.launching import find_chip

    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major, minor=0, name=name))
    with pytest.raises(RuntimeError, match=f"needs an NVIDIA GPU of sm_80 or later, got {name}"):
        find_chip(torch.device("cuda", 99))

"""What needs no engine. `make peers` loads the plugins into the real ones."""

import importlib.metadata
import subprocess
import sys
from types import SimpleNamespace

import pytest

import _specops_plugins
from specops import _library
from specops.adapters.plugins._plugin import Plugin, decline_if


def test_installed_plugins_import_nothing_until_they_are_asked_for(monkeypatch):
    monkeypatch.delenv("SPECOPS_PLUGIN", raising=False)
    groups = "vllm.general_plugins", "sglang.srt.plugins"
    names = [importlib.metadata.entry_points(group=group)["specops"].value for group in groups]
    assert names == ["_specops_plugins:vllm", "_specops_plugins:sglang"]
    code = "import sys, _specops_plugins as p; p.vllm(), p.sglang(); assert not {'torch', 'specops'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_unclear_switch_stops_either_engine(monkeypatch):
    monkeypatch.setenv("SPECOPS_PLUGIN", "yes")
    for install, error in (_specops_plugins.vllm, ValueError), (_specops_plugins.sglang, SystemExit):
        with pytest.raises(error, match="SPECOPS_PLUGIN must be 1 or 0, got 'yes'"):
            install()


@pytest.mark.parametrize(
    ("built", "gpu", "message"),
    [
        (None, (9, 0), "built without CUDA"),
        ("sm_80, sm_90", (8, 9), None),
        ("sm_80, sm_90", (7, 5), "this GPU is sm_75"),
        ("sm_80, sm_90", (10, 0), "this GPU is sm_100"),
        ("sm_80, sm_90, and as PTX for later GPUs", (10, 0), None),
        ("sm_90", None, "runs on CUDA or a CPU"),
    ],
)
def test_a_gpu_that_the_build_lacks_is_refused(built, gpu, message, monkeypatch):
    monkeypatch.setattr(_library, "has_cuda", lambda: bool(built))
    monkeypatch.setattr(_library, "cuda_archs", lambda: built)
    platform = SimpleNamespace(is_cpu=lambda: False, is_cuda=lambda: bool(gpu), get_device_capability=lambda: gpu)
    if message is None:
        assert Plugin("engine", "1.0").check_platform(platform) is None
    else:
        with pytest.raises(RuntimeError, match=message):
            Plugin("engine", "1.0").check_platform(platform)


def test_calls_that_go_back_are_counted_and_logged_ever_less_often(caplog):
    def ours(x):
        decline_if(odd_numbers=x % 2)
        if x < 0:
            raise ValueError("x must not be negative")
        return "ours"

    plugin, engine = Plugin("engine", "1.0"), SimpleNamespace(sample=lambda x: "theirs")
    call = plugin.in_place_of(engine, "sample", ours)
    assert [call(engine.sample, x) for x in [*range(24), -2]] == ["ours", "theirs"] * 12 + ["theirs"]
    assert plugin.calls == {"sample": {"specops": 12, "odd numbers": 12, "arguments that specops refuses": 1}}
    assert caplog.messages == [
        f"specops: {count} calls of sample have gone to engine's own code, for {reason}"
        for count, reason in [
            ("1 of 2", "odd numbers"),
            ("10 of 20", "odd numbers"),
            ("1 of 25", "x must not be negative"),
        ]
    ]

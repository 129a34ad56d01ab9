"""The NEON kernels on an x86 machine: cross-compiled, run under QEMU, and compared with the reference."""

import io
import json
import math
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from csrc import build_plan
from python_tests.ops import loss_cases
from python_tests.ops.cases import OPS, same_bits
from python_tests.ops.recurrent_cases import assert_near
from python_tests.ops.test_attention import TOLERANCE
from specops import reference

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


def calls(stream):
    """(op, arguments, results, arguments after the call), as neon_cases.cpp prints them."""
    parts = {"argument": {}, "result": {}, "changed": {}}
    for line in map(json.loads, iter(stream.readline, b"")):
        if line["role"] == "call":
            yield line["name"], *parts.values()
            parts = {role: {} for role in parts}
        elif line["role"] == "option":
            parts["argument"][line["name"]] = line["value"]
        else:
            dtype = getattr(torch, line["dtype"])
            data = bytearray(stream.read(math.prod(line["shape"]) * dtype.itemsize))
            tensor, own = torch.frombuffer(data, dtype=dtype).view(line["shape"]), parts[line["role"]]
            own[line["name"]] = [own[line["name"]], tensor] if line["name"] in own else tensor  # two make a list


@pytest.mark.skipif(platform.machine() != "x86_64", reason="on Arm, the whole suite runs on NEON")
@pytest.mark.skipif(not all(map(shutil.which, (COMPILER, EMULATOR))), reason=f"needs {COMPILER} and {EMULATOR}")
def test_neon_matches_the_reference():
    plan, command = build_plan.Plan(build_plan.CSRC.parent / "build" / "neon"), [COMPILER, *build_plan.cxx_flags("-O2")]
    plan.compile(command, [Path(__file__).with_name("neon_cases.cpp"), build_plan.CSRC / "common" / "scratch.cpp"])
    plan.compile_cpu_kernels(command, build_plan.ARM_ISAS)
    output = subprocess.check_output([EMULATOR, plan.link([COMPILER], ["-static", "-pthread"], "neon_cases")])
    seen = set()
    for op, arguments, results, changed in calls(io.BytesIO(output)):
        seen.add(op)
        if op == "distill_loss":
            tokens, vocabulary = arguments["hidden"].shape
            wanted = loss_cases.expected(arguments | dict(weight=torch.eye(vocabulary)), torch.ones(tokens), ["hidden"])
            torch.testing.assert_close(results, wanted, atol=1e-5, rtol=1e-5, check_dtype=False)
            continue
        schema = getattr(torch.ops.specops, op).default._schema
        lists = {
            each.name: [arguments[each.name]]
            for each in schema.arguments
            if "List" in str(each.type) and torch.is_tensor(arguments.get(each.name))
        }
        expected = getattr(reference, op)(**arguments | lists)
        expected = [expected] if isinstance(expected, torch.Tensor) else expected or []
        expected = expected[:2] if op == "draw_children" else expected  # floors need not be equal
        expected = expected[:4] if op == "block_tree" else expected  # the rest are empty
        for result, wanted in zip(results.values(), expected, strict=True):
            tolerance = TOLERANCE.get(wanted.dtype, 0)
            torch.testing.assert_close(result, wanted, atol=tolerance, rtol=tolerance)
        for name, tensor in changed.items():
            if op.startswith(("ssm", "delta")):
                assert_near(tensor, arguments[name], tensor.dtype)
            else:
                assert same_bits(tensor, arguments[name])
    assert seen == {*OPS, "distill_loss"}

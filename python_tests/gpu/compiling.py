"""`python -m python_tests.gpu.compiling MODULE ARCH [CASE...]`: compiles Triton ops with no GPU; prints JSON.

MODULE has `COMPILED`, the cases by name, and `launches(arch, **case)`. This needs a process of its own, because the
tests import Triton with its interpreter on.
"""

import functools
import importlib
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile

import torch

from python_tests.gpu.wgmma_races import races, stale_reads


def indices(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype)


def bound(launch, target):
    """The launcher's own view of a launch: its arguments, what it specialises on, and its options."""
    from triton.compiler import make_backend
    from triton.runtime.jit import create_function_from_signature

    bind = create_function_from_signature(launch.kernel.signature, launch.kernel.params, make_backend(target))
    return bind(*launch.args, **launch.options)


def compiled(launch, arch):
    """Specialised on the arguments as a real launch would be, and shown to a JIT hook as under vLLM."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend

    kernel, target = launch.kernel, GPUTarget("cuda", arch, 32)
    options, *source = kernel._pack_args(make_backend(target), dict(launch.options), *bound(launch, target))
    shown = dict(zip(["signature", "constants"], source, strict=False), configs=source[2:], options=options)
    if "target" in inspect.signature(kernel._call_hook).parameters:  # not in Triton 3.6
        shown["target"] = target
    kernel._call_hook(lambda **_: None, "key", device=0, is_warmup=False, **shown)
    return triton.compile(ASTSource(kernel, *source), target=target, options=options.__dict__)


def rounds_before_exp2(ptx):
    """Whether no exponent comes from a fused multiply-add, or from a product that ptxas is free to fuse."""
    exponents = set(re.findall(r"ex2\.approx\S*\s+%\w+, (%\w+)", ptx))
    return not exponents & set(re.findall(r"\b(?:fma\.rn|sub)\.f32\s+(%\w+)", ptx))


def waits_first(ptx):
    """Whether it waits for the kernel ahead before it touches memory. ptxas may move a read-only load past that."""
    before, wait, _ = ptx.partition("griddepcontrol.wait")
    return bool(wait) and not re.search(r"\w\.global|launch_dependents", before) and ".nc." not in ptx


@functools.cache
def dump(kernel, option):
    import triton

    tool = triton.knobs.nvidia.cuobjdump.path
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        environment = os.environ | {"NVDISASM_PATH": os.path.dirname(tool)}
        return subprocess.check_output([tool, option, file.name], text=True, env=environment)


def wgmma_races(kernel):
    """Only a wait that leaves products in flight can hide one, and disassembling is slow."""
    ptx = kernel.asm["ptx"]
    may_race = re.search(r"wgmma.wait_group\S* [1-9]", ptx) and re.search(r"wgmma.mma_async[^;]*}, *{", ptx)
    return races(dump(kernel, "-sass")) if may_race else []


def resources(kernel):
    found = wgmma_races(kernel)
    assert not found, f"{kernel.name} overwrites a wgmma's left operand in flight: convert the right one. {found}"
    found = stale_reads(kernel.asm["ptx"])
    assert not found, f"{kernel.name} may lose a loop's products: do not negate or bitcast their sum. {found}"
    usage = dump(kernel, "-res-usage")
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "tensor memory": kernel.metadata.tmem_size or 0,
        "rounds scores": rounds_before_exp2(kernel.asm["ptx"]),
        "starts early": kernel.metadata.launch_pdl,
        "waits first": waits_first(kernel.asm["ptx"]),
        "tensor cores": "mma" in kernel.asm["ptx"],
        "asynchronous loads": "cp.async" in kernel.asm["ptx"],
    }


def main(describe):
    module, arch = importlib.import_module(sys.argv[1]), int(sys.argv[2])
    for name in sys.argv[3:] or module.COMPILED:
        kernels = [describe(compiled(launch, arch)) for launch in module.launches(arch, **module.COMPILED[name])]
        print(json.dumps([name, kernels]), flush=True)


if __name__ == "__main__":
    main(resources)

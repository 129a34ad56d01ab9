"""`python -m python_tests.gpu.inspecting MODULE ARCH CASE...`: as `compiling`, and reads each kernel's IR too."""

import re

from python_tests.gpu.compiling import main, resources


def loops(ir):
    """The operations in each loop of Triton's GPU IR, its own first. An outer loop comes before those in it."""
    found = re.finditer(r"^( +)(?=[^\n]*scf\.(?:for|while) )(?=(.*?)^\1\}(?! do))", ir, re.MULTILINE | re.DOTALL)
    return [re.findall(r'(?:= |^ +)"?(\w+\.\w+)', loop[2], re.MULTILINE) for loop in found]


def describe(kernel):
    ir, ptx = kernel.asm["ttgir"], kernel.asm["ptx"]
    return resources(kernel) | {
        "warps": kernel.metadata.num_warps,
        "loops": loops(ir),
        "product rows": [*map(int, re.findall(r"(?:tt\.dot|warp_group_dot|tc_gen5_mma) .*? : \S+?<(\d+)x", ir))],
        "waits": "griddepcontrol.wait" in ptx,
    }


if __name__ == "__main__":
    main(describe)

"""`python -m python_tests.gpu.attention_code ARCH [CASE...]`: reads tree_attention's compiled code; prints JSON."""

import json
import math
import re
import sys

from python_tests.gpu import attention_cases
from python_tests.gpu.compiling import compiled, dump, resources


def repeats(ttgir):
    """The most warps that compute the same entry of a product. Warps that overhang a tile wrap around it."""
    pattern = r"(#\w+) = #ttg.nvidia_mma<.*warpsPerCTA = \[(\d+), (\d+)\].*instrShape = \[(\d+), (\d+)"
    spans = {name: (int(a) * int(m), int(b) * int(n)) for name, a, b, m, n in re.findall(pattern, ttgir)}
    products = re.findall(r"(?:tt\.dot|ttng\.warp_group_dot) .*-> tensor<(\d+)x(\d+)xf32, (#\w+)>", ttgir)
    overhangs = [[span / int(size) for span, size in zip(spans[name], shape, strict=True)] for *shape, name in products]
    return max((math.prod(max(each, 1) for each in overhang) for overhang in overhangs), default=1)


def main_loop(sass):
    """The instructions of the loop over keys: the longest that multiplies and stores no result.

    The branches for steps at an edge are among them, so counts err on the high side.
    """
    code = [(int(address, 16), text) for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)]
    jumps = [(int(to[1], 16), address) for address, text in code if (to := re.search(r"\bBRA\b.*0x(\w+)", text))]
    loops = ["\n".join(text for address, text in code if first <= address <= last) for first, last in jumps]
    return max((loop for loop in loops if "MMA" in loop and not re.search(r"\bSTG\b", loop)), key=len)


def shared_bytes(loop):
    """What a warp's turn of the loop moves to or from shared memory: by its own instructions, and through wgmma.

    Every lane counts, even under a predicate or in a broadcast. A warp has a quarter of its warpgroup's operands.
    """
    own = 0
    for name, suffixes in re.findall(r"^(?!@!PT)(?:@\S+ )?(LDSM|STSM|LDGSTS|LDS|STS)((?:\.\w+)*) ", loop, re.M):
        if name.endswith("SM"):
            own += 128 * int(found[1] if (found := re.search(r"\.([24])$", suffixes)) else 1)
        else:
            own += 4 * int(found[1] if (found := re.search(r"\.[US]?(8|16|64|128)\b", suffixes)) else 32)
    products = re.findall(r"HGMMA\.64x(\d+)x16\S* R\d+, (gdesc)?", loop)  # a descriptor first: A is in shared memory
    return own, sum((int(columns) + 64 * bool(shared_a)) * 16 * 2 for columns, shared_a in products) // 4


def multiplications(loop):
    """A warp's 16-bit multiply-adds on tensor cores in one turn."""
    columns = sum(map(int, re.findall(r"HGMMA\.64x(\d+)x16", loop))) + 8 * loop.count("HMMA.16816")
    return 16 * columns * 16


def describe(launch, kernel):
    """The counts are for each pair of a key and a query row."""
    loop, tiles = main_loop(dump(kernel, "-sass")), launch.options
    share = tiles["num_warps"] / (tiles["BLOCK_M"] * tiles["BLOCK_N"])
    own, through_wgmma = shared_bytes(loop)
    return {
        "repeats": repeats(kernel.asm["ttgir"]),
        "spills in the loop": loop.count("STL"),
        "reloads in the loop": loop.count("LDL"),
        "loads first": 0 <= loop.find("LDGSTS") < loop.find("MMA"),
        "warps": tiles["num_warps"],
        "multiplications": multiplications(loop) * share,
        "wgmma": "HGMMA" in loop and "HMMA" not in loop,
        "shared bytes": own * share,
        "shared bytes with wgmma": (own + through_wgmma) * share,
    }


if __name__ == "__main__":
    arch = int(sys.argv[1])
    for name in sys.argv[2:] or attention_cases.COMPILED:
        launches = attention_cases.launches(arch, **attention_cases.COMPILED[name])
        attend, merge = (compiled(launches[index], arch) for index in (0, -1))
        print(json.dumps([name, [resources(attend) | describe(launches[0], attend), resources(merge)]]), flush=True)

"""`python -m python_tests.gpu.racy_product`: prints the races in a product that ptxas 12.8 gets wrong."""

import json

import torch
import triton
import triton.language as tl

from python_tests.gpu.compiling import compiled, wgmma_races
from specops._triton.launching import Launch


@triton.jit
def product(left, right, out, depth):
    rows, columns, total = tl.arange(0, 64), tl.arange(0, 128), tl.zeros((64, 128), tl.float32)
    for start in range(0, depth, 64):
        in_registers = tl.load(left + rows[:, None] * depth + rows[None, :] + start) + 1
        total = tl.dot(in_registers, tl.load(right + (rows[:, None] + start) * 128 + columns[None, :]), total)
    tl.store(out + rows[:, None] * 128 + columns[None, :], total)


if __name__ == "__main__":
    halves = torch.empty(64, dtype=torch.float16)
    launch = Launch(product, (1,), (halves, halves, halves.float(), 1024), dict(num_stages=3))
    print(json.dumps(wgmma_races(compiled(launch, 90))))

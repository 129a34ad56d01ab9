"""How much memory a batch's cache may take."""

import os
from pathlib import Path

import torch

from specops.runtime.runner import Runner

CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def default_cache_bytes(runner: Runner, held: int) -> int:
    """Half of what is left, with the `held` bytes of an earlier cache. The rest is for passes and for the drafter."""
    if (device := runner.device).type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + unused + held) // 2
    limits = [path.read_text().strip() for path in map(Path, CONTAINER_LIMITS) if path.exists()]
    total = min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *map(int, filter(str.isdigit, limits))])
    return (total - sum(weight.nbytes for weight in runner.model.parameters())) // 2

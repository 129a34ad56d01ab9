"""The table of measured launch settings, which `python -m bench.gpu_tune` writes and the planners read.

The file is `{"version": 1, "architectures": {"sm_90": {KEY: {SETTING: VALUE}}}}`. A key is a kernel, then its shape.
"""

import json
from pathlib import Path
from typing import Any

from specops._files import replacing

PATH = Path(__file__).with_name("tuning.json")
VERSION = 1

# By kernel: every value that a table may hold, and that the sweep tries.
CHOICES: dict[str, dict[str, tuple[int, ...]]] = {
    "attend": {
        "BLOCK_M": (16, 32, 64, 128), "BLOCK_N": (16, 32, 64, 128), "num_warps": (4, 8), "num_stages": (3, 5, 7),
        "programs_per_sm": (1, 2, 3, 4),
    },
    "attend_latent": {"enabled": (0, 1)},  # 0 gives MLA the general kernel, as on other chips
    "weigh": {
        "BLOCK_M": (16, 32, 64), "BLOCK_N": (32, 64, 128), "num_warps": (4, 8), "num_stages": (3, 5, 7),
        "programs_per_sm": (1, 2, 3, 4),
    },
    "attend_planes": {"block_rows": (8, 16, 32), "stages": (2, 3, 4), "warps_per_sm": (4, 8, 12, 16)},
    "summarise": {
        "BLOCK_N": (32, 64, 128), "BLOCK_K": (64, 128, 256), "num_warps": (4, 8), "num_stages": (3, 4, 5, 6),
        "warps_per_sm": (8, 16, 24),
    },
    "multiply": {"block_rows": (32, 64, 128), "num_warps": (2, 4, 8), "programs_per_sm": (3, 9, 27)},
    "walk": {"block_rows": (8, 16, 32, 64), "num_warps": (1, 2, 4)},
    "convolve": {
        "NODES": (1, 2, 4, 8), "BLOCK": (128, 256, 512), "num_warps": (1, 2, 4, 8), "programs_per_sm": (8, 32, 128),
    },
}  # fmt: skip
# Settings that a stored table may still hold, and that no planner reads.
RETIRED = {"attend_planes": ("BLOCK_M", "BLOCK_N", "num_warps", "num_stages", "programs_per_sm")}

Table = dict[str, dict[str, int]]


def key_of(kernel: str, shape: dict[str, object]) -> str:
    return " ".join([kernel, *(f"{name}={value}" for name, value in shape.items())])


def _check(content: Any) -> dict[str, Table]:
    if content["version"] != VERSION:
        raise ValueError(f"its format is version {content['version']}, and this specops reads version {VERSION}")
    for table in content["architectures"].values():
        for key, settings in table.items():
            kernel = key.split(" ")[0]
            for name, value in settings.items():
                is_known = value in CHOICES.get(kernel, {}).get(name, ()) or name in RETIRED.get(kernel, ())
                if type(value) is not int or not is_known:
                    raise ValueError(f"{name} cannot be {value!r} for {key!r}")
    return content["architectures"]


def _read_all() -> dict[str, Table]:
    try:
        return _check(json.loads(PATH.read_text()))
    except FileNotFoundError:
        return {}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise RuntimeError(
            f"specops cannot use {PATH} ({type(error).__name__}: {error}). Delete it to get the default settings."
        ) from error


def read(arch: int) -> Table:
    return _read_all().get(f"sm_{arch}", {})


def write(arch: int, table: Table) -> None:
    """Replaces one architecture's table. A reader sees the old file or the new one, never a part."""
    content = {"version": VERSION, "architectures": _read_all() | {f"sm_{arch}": table}}
    _check(content)
    with replacing(PATH) as file:
        file.write(f"{json.dumps(content, indent=2, sort_keys=True)}\n".encode())

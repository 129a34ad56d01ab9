"""The scans that the short run times, to be compiled with exactly its arguments."""

from unittest import mock

import torch

from bench.gpu.plan import FAMILIES

CASES = [case for family in FAMILIES.values() for case in family if case.op.endswith("_scan")]
COMPILED = {f"{case.op}, {case.shape()}": dict(case=case) for case in CASES}


def launches(arch, case):
    from specops._library import TRITON_PLANNERS
    from specops._triton.launching import Chip, find_planner

    with mock.patch.object(torch, "get_default_device", lambda: torch.device("cuda")):  # which decides their types
        job = case.bind(**case.inputs())
    return find_planner(TRITON_PLANNERS[case.op])(Chip(arch, 132), *job.args, **job.keywords)[1]

"""Every case, its rivals, and the checks that come before a timing."""

import copy
import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import specops
from bench import peers
from bench.cases import (
    attention,
    block_tree,
    candidates,
    experts,
    kv_cache,
    linear,
    lm_head,
    mass,
    quantized,
    recurrent,
    relaxed,
    sampling,
    tree,
    verify,
    weights,
)

FAMILIES = (
    tree, candidates, block_tree, kv_cache, attention, mass, quantized, verify, sampling, relaxed, lm_head, linear,
    weights, experts, recurrent,
)  # fmt: skip
CASES = [case for family in FAMILIES for case in family.CASES]
MOST_RELATIVE_ERROR = 0.03


def rivals_of(case, device):
    rivals = (*case.rivals, *peers.RIVALS.get(case.op, ()))
    return [rival for rival in rivals if device.type in rival.devices and rival.applies(case)]


@functools.lru_cache(maxsize=1)
def prepared(case, device):
    """The inputs, and what our op makes of them."""
    torch.manual_seed(0)
    with device:
        inputs = case.inputs()
    case.bind(**copy.deepcopy(inputs))()  # a Triton op's first call takes another path than those that are timed
    job = case.bind(**copy.deepcopy(inputs))
    return inputs, case.outcome(job, job())


def our_job(case, device):
    return case.bind(**copy.deepcopy(prepared(case, device)[0]))


def check_with_reference(case, device):
    """The reference runs on the CPU, as in the tests."""
    inputs, ours = tree_map_only(torch.Tensor, lambda each: each.to("cpu", copy=True), prepared(case, device))
    bound = case.bind(**inputs)
    job = functools.partial(getattr(specops.reference, case.op), *bound.args, **bound.keywords)
    expected = case.outcome(job, job())
    torch.testing.assert_close(ours, expected, atol=case.tolerance, rtol=case.tolerance, check_dtype=False)
    for got, wanted in zip(tree_leaves(ours), tree_leaves(expected), strict=True):
        if got.is_floating_point():  # over a long prefix, all the values are under the tolerance
            error, size = ((each.nan_to_num(0, 0, 0).norm()) for each in (got.double() - wanted, wanted.double()))
            assert error <= MOST_RELATIVE_ERROR * size, f"the relative error is {error / size:.2g}"


def checked_job(case, rival, device):
    inputs, ours = prepared(case, device)
    with device:
        job = rival.bind(case, **copy.deepcopy(inputs))
    theirs = rival.outcome(case, job, job())
    with device:
        case.check(theirs, ours, inputs)
    return job

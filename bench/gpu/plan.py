"""What the short run checks and times, in order of value. A CPU rehearses it on tiny shapes."""

import contextlib
import dataclasses
from functools import partial
from unittest import mock

import torch

from bench import contenders, peers, rates, timing
from bench.case import DEEPSEEK, TINY
from bench.cases.attention import LatentAttention, RaggedAttention, TreeAttention
from bench.cases.recurrent import Scan
from bench.cases.verify import Verify
from bench.gpu import loop
from bench.gpu.trial import Trial
from bench.results import MACHINE, OURS

SHARDED_DEEPSEEK = dataclasses.replace(DEEPSEEK, name="DeepSeek-V3, 16 heads", heads=16)  # on each of 8 GPUs
TINY_MLA = dataclasses.replace(TINY, name="tiny MLA", key_dim=32)
TINY_SIZES = dict(requests=2, nodes=4, prefix=128, short=8, subset=32, layers=1, width=2, depth=2, rank=8)


def main_cases(*ops):
    return [case for case in contenders.CASES if case.main and case.op in ops]


FAMILIES = {
    "verify": [*main_cases("verify"), Verify(requests=1, nodes=64, sampling="sampled")],
    "attention": [
        TreeAttention(requests=1, nodes=16, main=True),
        TreeAttention(nodes=64, main=True),
        RaggedAttention(requests=32, nodes=4, prefix=32_768),
        TreeAttention(nodes=8),
        TreeAttention(requests=1, nodes=1),
        TreeAttention(requests=256, nodes=4, prefix=512),
    ],
    "head": main_cases("lm_head_topk"),
    "scans": [
        *(Scan(layer=layer, requests=32) for layer in ("Mamba-2 1.3B", "Qwen3-Next", "Kimi Linear")),
        *main_cases("ssm_tree_scan", "delta_tree_scan", "conv_tree_scan"),
    ],
    "MLA": [
        LatentAttention(model=SHARDED_DEEPSEEK, nodes=64, is_chain=False),
        *(LatentAttention(model=SHARDED_DEEPSEEK, nodes=nodes) for nodes in (64, 4)),
        LatentAttention(model=DEEPSEEK, requests=1, nodes=4),
    ],
    "trees": main_cases(
        "tree_mask", "tree_select", "tree_grow", "tree_merge", "block_tree", "kv_append", "kv_compact", "gather_path"
    ),
    "commits": main_cases("ssm_commit", "delta_commit", "conv_commit", "ssm_commit_scan", "delta_commit_scan"),
    "sampling": main_cases("draw_children", "token_logprobs", "token_stats", "verify_relaxed"),
    "long context": main_cases("merge_attention", "quantized_attention", "kv_quantize", "attention_mass"),
}

# For a kernel that stays for older GPUs: the variables that force it.
CLUSTERS = {"no clusters": (("SPECOPS_MAX_CLUSTER", "1"),), "clusters of 8": (("SPECOPS_MAX_CLUSTER", "8"),)}


@contextlib.contextmanager
def without_mla_kernel(device):
    from bench import gpu_tune
    from specops._triton import launching

    chip = launching.find_chip(device)
    forced = gpu_tune.Trial(chip.arch, chip.multiprocessors, changes={"enabled": 0})
    with mock.patch.object(launching, "find_chip", lambda _: forced), mock.patch.object(launching, "_recipes", {}):
        contenders.prepared.cache_clear()
        yield
        contenders.prepared.cache_clear()


def target_of(case):
    """On an H100."""
    microseconds = dict(tree_mask=5, tree_select=5, kv_append=5, kv_compact=10, verify=25)
    if case.op in microseconds and (case.op != "verify" or case.requests == 8):
        return {"seconds": microseconds[case.op] * 1e-6}
    if isinstance(case, LatentAttention):  # its target is a rival's time
        return {}
    if case.op.endswith(("_scan", "_commit")):
        return {"share": 0.7}
    return {"tree_attention": {"share": 0.8}, "lm_head_topk": {"share": 0.85}}.get(case.op, {})


def shrunk(case):
    sizes = {name: size for name, size in TINY_SIZES.items() if hasattr(case, name)}
    return dataclasses.replace(case, model=TINY_MLA if case.model.is_mla else TINY, main=False, **sizes)


@torch.inference_mode()
def time_op(case, rival, device):
    job = contenders.checked_job(case, rival, device) if rival else contenders.our_job(case, device)
    with device:
        work = case.work()
    jobs = timing.rotation(job, work.touched, device)
    seconds = {"eager": timing.eager_seconds(jobs, device)}
    if device.type == "cuda" and (not rival or rival.capturable):
        seconds["graph"] = timing.graph_seconds(jobs)
    return seconds if rival else seconds | {"work": dataclasses.asdict(work)}


def trials_of(family, case, device):
    about = (
        dict(shape=case.shape(), target=target_of(case))
        if device.type == "cuda"
        else dict(shape=f"{case.shape()}, shrunk")
    )
    trial = partial(Trial, family=family, op=case.op, **about)
    ours = dict(
        check=torch.inference_mode()(partial(contenders.check_with_reference, case, device)),
        time=partial(time_op, case, None, device),
    )
    yield trial(**ours)
    for name, variables in CLUSTERS.items() if family == "verify" else ():
        yield trial(contender=f"{OURS}, {name}", variables=variables, **ours)
    if family == "MLA" and device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0):
        general = {purpose: without_mla_kernel(device)(job) for purpose, job in ours.items()}
        yield trial(contender=f"{OURS}, the general kernel", **general)
    for rival in contenders.rivals_of(case, device):
        if not rival.absence():
            check = torch.inference_mode()(partial(contenders.checked_job, case, rival, device))
            yield trial(contender=rival.name, check=check, time=partial(time_op, case, rival, device))


def trials(device):
    def measure():
        absent = sorted({rival.package for rivals in peers.RIVALS.values() for rival in rivals if rival.absence()})
        note = f"Not installed, and so not raced: {', '.join(absent)}." if absent else ""
        return {"rates": dataclasses.asdict(rates.measure(device)), "note": note}

    found = [Trial(family=next(iter(FAMILIES)), op=MACHINE, shape="its rates", check=lambda: None, time=measure)]
    for family, cases in FAMILIES.items():
        for case in cases if device.type == "cuda" else dict.fromkeys(map(shrunk, cases)):
            found += trials_of(family, case, device)
    return [*found, *loop.trials(device)]

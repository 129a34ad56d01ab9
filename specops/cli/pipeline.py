"""`specops pipeline`: decodes prompts with a process for each model, on this machine or under torchrun."""

import argparse
import contextlib
import dataclasses
from typing import Any

import torch

from specops._messages import note
from specops.cli.encoder import Encoder
from specops.cli.job import open_job
from specops.cli.options import Options
from specops.cli.prompts import Prompt
from specops.pipeline._front import WINDOW, Front, check_shape
from specops.pipeline._profile import Profile
from specops.pipeline._setup import Setup, check_devices, check_models, make_setups
from specops.pipeline._torchrun import Rank
from specops.runtime.sampling import SamplingParams

MEASURED_PROMPTS, MEASURED_TOKENS = 4, 64


def run(args: argparse.Namespace) -> int:
    rank = Rank.from_environment()
    threads = args.threads or (torch.get_num_threads() if rank else None)  # torchrun has shared them out already
    setups = make_setups(args.model, args.device or "cpu", threads, args.backend, args.patience)
    shape = check_shape(WINDOW if args.window is None else args.window, args.branches or 0)
    if args.pick and (args.window, args.branches) != (None, None):
        raise ValueError("--pick chooses the window and the branches, so it cannot be given them")
    if args.pick and rank:
        raise ValueError("--pick may drop stages, so it cannot run under torchrun: run it first, by itself")
    if rank and (own := rank.own(setups)) is not setups[-1]:
        rank.draft(own)  # the last rank checks the rest, and torchrun ends this one if it refuses
        return 0

    options = Options.of(args)
    check_devices(setups[-1:] if rank and not rank.is_local else setups)
    check_models(args.model)
    encoder = Encoder(args.model[-1], raw=args.raw, system=args.system)
    with open_job(args, options, encoder) as job:
        asked = job.upcoming(MEASURED_PROMPTS if args.pick else 1)
        if asked and args.pick:
            setups, shape = _pick(args, setups, _tokens_of(asked, encoder), options.sampling)
        if asked or rank:  # the other ranks wait to be told that the job is over
            with rank.lead(setups[-1], *shape) if rank else Front(setups, *shape) as front:
                front.tokenizer = encoder.tokenizer
                job.run(front, 1)
    return job.status


def _tokens_of(prompts: list[Prompt], encoder: Encoder) -> list[list[int]]:
    """Of those that can be measured on. The job reports the others."""
    encoded = []
    for prompt in prompts:
        with contextlib.suppress(ValueError):
            encoded += [] if prompt.fault else [encoder.encode(prompt).tokens]
    if not encoded:
        raise ValueError(f"--pick measures on the first {MEASURED_PROMPTS} prompts, and all of those are refused")
    return encoded


def _pick(
    args: argparse.Namespace, setups: list[Setup], prompts: list[list[int]], sampling: SamplingParams
) -> tuple[list[Setup], tuple[int, int]]:
    devices, threads = [setup.device for setup in setups], [setup.threads for setup in setups]
    tokens = min(args.max_new_tokens, MEASURED_TOKENS)
    sampling = dataclasses.replace(sampling, max_tokens=None, n=None, stop_strings=None, json_schema=None)
    note("[measuring each model by itself]")
    profile = Profile.measure(
        args.model, prompts, tokens, devices=devices, threads=threads, sampling=sampling, seed=args.seed
    )
    assert profile.per_draft
    for setup, seconds, more in zip(setups, profile.seconds, profile.per_draft, strict=True):
        rates = (f", {rate:.0%} agreed by stage {j}" for (i, j), rate in profile.acceptance.items() if i == setup.index)
        note(f"[{setup.name()}: {seconds * 1e3:.1f} ms a pass, {more * 1e3:.1f} ms a draft{''.join(rates)}]")
    stages, window, branches, speed = profile.pick()
    note(
        f"[picked stages {', '.join(map(str, stages))} with --window {window} --branches {branches}: "
        f"{speed:.1f} tokens a second predicted, and {1 / profile.seconds[-1]:.1f} for the last stage alone]"
    )
    models, devices, threads = (_only(stages, each) for each in (args.model, devices, threads))
    return make_setups(models, devices, args.threads and threads, args.backend, args.patience), (window, branches)


def _only(stages: tuple[int, ...], values: list[Any]) -> list[Any]:
    return [values[stage] for stage in stages]

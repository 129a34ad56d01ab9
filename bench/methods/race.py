"""Decoders take turns on the same prompts, and each is set beside plain decoding and the best fixed setting."""

import argparse
import copy
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch

import specops
from bench import results
from bench.spec_bench import first_prompts
from bench.ways import NEAR_TIE, gap_at_first_difference, passes
from specops.cli.display import Speed
from specops.runtime.loading import encode, load_tokenizer

PLAIN = "plain decoding"


def parser(description, new_tokens=64):
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    flags.add_argument("--assistant", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    flags.add_argument("--prompts-per-task", type=int, default=1)
    flags.add_argument("--new-tokens", type=int, default=new_tokens)
    return flags


def prompts_of(args):
    tokenizer = load_tokenizer(args.model)
    return [encode(tokenizer, text) for _, text in first_prompts(args.questions, args.prompts_per_task)]


def race(model, fixed, others, prompts, new_tokens, batch=1, counts=None):
    """A Markdown table. `fixed` and `others` are decoders by name. Each must give plain decoding's text.

    `counts` adds columns: for each title, a `Counter` by name that the decoders fill.
    """
    decoders = {PLAIN: specops.Decoder(model, None), **fixed, **others}
    texts, speeds = defaultdict(dict), dict.fromkeys(decoders, Speed())
    for first in range(0, len(prompts), batch):
        print(f"prompt {first + 1} of {len(prompts)}", file=sys.stderr)
        own = prompts[first : first + batch]
        take_turns(
            {name: passes(model, decoders[name], own, new_tokens, texts=texts[name]) for name in decoders}, speeds
        )
    for name, own in texts.items():
        for prompt, tokens in own.items():
            _check(model, name, list(prompt), texts[PLAIN][prompt], tokens)
    best = max(fixed or [PLAIN], key=lambda name: speeds[name].rate)
    rows = [["Way", "Tokens a step", "Tokens a second", "Over plain", "Over the best fixed"], ["---"] * 5]
    for name, speed in speeds.items():
        gains = (f"{speed.rate / speeds[other].rate:.2f}x" for other in (PLAIN, best))
        rows.append(
            [f"**{name}**" if name == best else name, f"{speed.tokens / speed.steps:.2f}", f"{speed.rate:.1f}", *gains]
        )
    for title, totals in (counts or {}).items():
        cells = [f"{title} a step", "---", *(f"{totals[name] / speed.steps:.1f}" for name, speed in speeds.items())]
        for row, cell in zip(rows, cells, strict=True):
            row.insert(-3, cell)
    return f"{results.hardware(model.device)}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def take_turns(runners, speeds):
    """The runner with the fewest tokens takes the next step, so that a machine's slow spells fall on all alike."""
    tokens = {name: len(next(runner)) for name, runner in runners.items()}  # the prefills, which are not timed
    while tokens:
        name, began = min(tokens, key=tokens.get), time.perf_counter()
        if run := next(runners[name], None):
            speeds[name] += Speed(len(run), 1, time.perf_counter() - began)
            tokens[name] += len(run)
        else:
            del tokens[name]


def _check(model, name, prompt, expected, tokens):
    if tokens == expected or (model.device.type == "cuda" and model.dtype != torch.float32):  # 16 bits tip near-ties
        return
    if not gap_at_first_difference(copy.deepcopy(model).float(), prompt, expected, tokens) < NEAR_TIE:
        raise ValueError(f"{name} does not give plain decoding's text")

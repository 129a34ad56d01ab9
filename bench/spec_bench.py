"""`python -m bench.spec_bench QUESTIONS.jsonl`: exactness and speed on the first prompts of Spec-Bench's six tasks."""

import argparse
import json
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch

import specops
from bench.ways import NEAR_TIE, by_specops, by_transformers, gap_at_first_difference
from specops import _library
from specops.cli.display import Speed
from specops.cli.main import report_errors
from specops.cli.models import encode, load_model, load_tokenizer

LARGE_TASKS = ("translation", "summarization", "qa", "math_reasoning", "rag")  # the rest are MT-Bench's categories
PLAIN, TREES = "specops, plain", "specops, trees"


def first_prompts(path, count):
    tasks = defaultdict(list)
    for record in map(json.loads, filter(str.strip, path.read_text("utf-8-sig").split("\n"))):
        tasks[record["category"] if record["category"] in LARGE_TASKS else "conversation"].append(record["turns"][0])
    return [(task, text) for task, texts in tasks.items() for text in texts[:count]]


def print_speeds(speeds):
    tasks = list(speeds[TREES])
    print(f"| tokens a second | {' | '.join(tasks)} | all | tokens a step |\n" + "|---" * (len(tasks) + 3) + "|")
    totals = {way: sum(by_task.values(), Speed()) for way, by_task in speeds.items()}
    for way, total in totals.items():
        rates = " | ".join(f"{speed.rate:.1f}" for speed in (*speeds[way].values(), total))
        print(f"| {way} | {rates} | {total.tokens / total.steps:.2f} |")
    best = max(total.rate for way, total in totals.items() if way.startswith("transformers"))
    trees, plain = totals[TREES].rate, totals[PLAIN].rate
    print(f"\nTrees: {trees / best:.2f}x the fastest of transformers, {trees / plain:.2f}x our plain decoding.")


def run(args):
    texts = first_prompts(args.questions, args.prompts_per_task)
    model, tokenizer = load_model(args.model, args.device), load_tokenizer(args.model)
    original = load_model(args.model, args.device, torch.float32)
    ways = {
        "transformers, float32": by_transformers(original),
        "transformers, prompt lookup": by_transformers(original, prompt_lookup_num_tokens=10),
        "transformers, 16-bit": by_transformers(model),  # rounds differently, so its text is not compared
        PLAIN: by_specops(model, None),
        TREES: by_specops(model, "auto"),
    }
    prompts = [encode(tokenizer, text) for _, text in texts]
    speeds, outputs = {way: defaultdict(Speed) for way in ways}, defaultdict(list)
    # The ways take turns, so that a busy moment on the machine slows them all.
    for number, ((task, _), prompt) in enumerate(zip(texts, prompts, strict=True), 1):
        print(f"prompt {number} of {len(prompts)}", file=sys.stderr)
        for way, decode in ways.items():
            timer = decode(prompt, args.new_tokens)
            speeds[way][task] += timer.speed
            outputs[way].append(timer.tokens)
    print(f"{args.model}: {args.device}, {_library.active_isa()}, {torch.get_num_threads()} threads\n")
    print_speeds(speeds)

    for way, drafter in ((PLAIN, None), (TREES, "auto")):
        batch, prefilled = defaultdict(list), 0
        for index, tokens in specops.Decoder(model, drafter).stream(prompts, args.new_tokens):
            prefilled = prefilled or time.perf_counter()
            batch[index] += tokens
        rate = (sum(map(len, batch.values())) - len(batch)) / (time.perf_counter() - prefilled)
        print(f"{way}, in one batch: {rate:.1f} tokens a second")
        outputs[f"{way}, in one batch"] = list(batch.values())

    wrong = []
    for way in (way for way in outputs if way.startswith("specops")):
        triples = zip(prompts, outputs["transformers, float32"], outputs[way], strict=True)
        gaps = [gap for triple in triples if (gap := gap_at_first_difference(original, *triple)) is not None]
        print(f"{way}: {len(prompts) - len(gaps)} of {len(prompts)} texts equal transformers'; logit gaps {gaps}")
        wrong += [gap for gap in gaps if not gap < NEAR_TIE]
    if wrong and (args.device == "cpu" or model.dtype == torch.float32):  # a GPU computes in the weights' type
        raise ValueError(f"{len(wrong)} texts differ by more than a tie")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--prompts-per-task", type=int, default=4)
    parser.add_argument("--new-tokens", type=int, default=128)
    raise SystemExit(report_errors(lambda: run(parser.parse_args())))

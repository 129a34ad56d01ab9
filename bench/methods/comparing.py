"""A comparison on Spec-Bench's prompts, in which each method is also set beside the best fixed setting."""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path

from bench import results, tables
from specops.cli.main import report_errors
from specops.cli.prompts import read_prompts
from specops.comparison import PLAIN, Comparison
from specops.runtime.loading import encode, load_tokenizer

LARGE_TASKS = ("translation", "summarization", "qa", "math_reasoning", "rag")  # the rest are MT-Bench's categories


def parser(description, new_tokens=64, prompts_per_task=1):
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    flags.add_argument("--assistant", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the draft model")
    flags.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    flags.add_argument("--prompts-per-task", type=int, default=prompts_per_task)
    flags.add_argument("--new-tokens", type=int, default=new_tokens)
    return flags


def run_parts(flags, *parts):
    """Prints the table that each chosen part gives. The result is the exit status."""
    by_name = {part.__name__: part for part in parts}
    flags.add_argument("--parts", nargs="+", choices=by_name, default=[*by_name])
    args = flags.parse_args()
    return max(report_errors(lambda name=name: print(by_name[name](args), flush=True)) for name in args.parts)


def first_prompts(path, count):
    tasks = defaultdict(list)
    for prompt in read_prompts(path):
        tasks[prompt.category if prompt.category in LARGE_TASKS else "conversation"].append(prompt.text)
    return [(task, text) for task, texts in tasks.items() for text in texts[:count]]


def records(path):
    """Spec-Bench's own, with every turn and the reference answers."""
    return [json.loads(line) for line in path.read_text("utf-8-sig").split("\n") if line.strip()]


def prompts_of(args):
    tokenizer = load_tokenizer(args.model)
    return [encode(tokenizer, text) for _, text in first_prompts(args.questions, args.prompts_per_task)]


def compare(model, contenders, prompts, new_tokens, batch=1):
    """The comparison, and plain decoding's tokens. Methods that learn are measured while they learn."""
    comparison, texts = Comparison(model, contenders, warm_up=False, share=True), []
    for first in range(0, len(prompts), batch):
        print(f"prompt {first + 1} of {len(prompts)}", file=sys.stderr)
        latest = comparison.add_round(comparison.plain.admit(prompts[first : first + batch], new_tokens))
        texts += [result.tokens for result in latest.results[PLAIN]]
    check_texts(comparison, contenders)
    return comparison, texts


def check_texts(comparison, names):
    if wrong := [name for name in names if comparison.texts[name]["different"]]:
        raise ValueError(f"the text is not that of plain decoding with: {', '.join(map(str, wrong))}")


def table_of(model, fixed, others, prompts, new_tokens, batch=1, draft_passes=None):
    """A Markdown table. `fixed` and `others` are decoders by name, and they fill the `Counter` `draft_passes`."""
    comparison, _ = compare(model, fixed | others, prompts, new_tokens, batch)
    stats = {name: comparison.stats(name) for name in comparison.contenders}
    best, rows = max(fixed, key=lambda name: stats[name].tokens_per_second), []
    for name, own in stats.items():
        counts = [own.tokens, own.draft_tokens, *([draft_passes[name]] if draft_passes else [])]
        gains = (f"{own.tokens_per_second / stats[other].tokens_per_second:.2f}x" for other in (PLAIN, best))
        figures = *(f"{count / own.passes:.2f}" for count in counts), f"{own.tokens_per_second:.1f}", *gains
        rows.append([f"**{name}**" if name == best else name, *figures])
    counted = ["Tokens a step", "Draft tokens a step", *(["Draft passes a step"] if draft_passes else [])]
    columns = ["Method", *counted, "Tokens a second", "Over plain", "Over the best fixed"]
    return tables.table(results.hardware(model.device), columns, rows)

"""`python -m bench.spec_bench QUESTIONS.jsonl`: exactness and speed on the first prompts of Spec-Bench's six tasks."""

import argparse
import dataclasses
import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch

from bench import llama_cpp_way, results, tables
from bench.ways import NEAR_TIE, SharedPrefill, by_specops, by_transformers
from specops.cli.display import Speed, Timer
from specops.cli.main import report_errors
from specops.runtime.loading import encode, load_model, load_tokenizer

LARGE_TASKS = ("translation", "summarization", "qa", "math_reasoning", "rag")  # the rest are MT-Bench's categories
PLAIN, TREES = "specops, plain", "specops, trees"
TEMPERATURES = (0.0, 0.8)
SHORT = 24  # tokens for the ways that take longest. A shorter context can only favour those without drafts


def first_prompts(path, count):
    tasks = defaultdict(list)
    for record in map(json.loads, filter(str.strip, path.read_text("utf-8-sig").split("\n"))):
        tasks[record["category"] if record["category"] in LARGE_TASKS else "conversation"].append(record["turns"][0])
    return [(task, text) for task, texts in tasks.items() for text in texts[:count]]


@dataclasses.dataclass
class Race:
    """The ways at one temperature and batch size. Each is a function and its most tokens."""

    temperature: float
    batch: int
    ways: dict = dataclasses.field(default_factory=dict)
    absent: dict = dataclasses.field(default_factory=dict)
    speeds: dict = dataclasses.field(default_factory=lambda: defaultdict(lambda: defaultdict(Speed)))
    texts: dict = dataclasses.field(default_factory=lambda: defaultdict(dict))  # by way and prompt

    def run(self, task, prompts):
        for way, (decode, count) in self.ways.items():
            timer = decode(prompts, count, Timer())
            self.speeds[way][task] += timer.speed
            if self.batch == 1:
                self.texts[way][tuple(prompts[0])] = timer.tokens

    def best(self, family):
        ways = [tasks for way, tasks in self.speeds.items() if way.startswith(family)]
        return max((sum(tasks.values(), Speed()).rate for tasks in ways), default=None)

    def row(self, model_name):
        others = {
            "the fastest of transformers": "transformers",
            "our plain decoding": PLAIN,
            "llama.cpp's best": "llama",
        }
        gains = [f"{self.best(TREES) / rate:.2f}x {name}" for name, way in others.items() if (rate := self.best(way))]
        title = f"Batch {self.batch}, " + (f"temperature {self.temperature}" if self.temperature else "greedy")
        ways = {way: {task: dataclasses.astuple(s) for task, s in tasks.items()} for way, tasks in self.speeds.items()}
        return dict(title=title, note=f"{model_name}. Trees are {', '.join(gains)}.", ways=ways, absent=self.absent)


def make_races(args, model, original, engines):
    assistant, prefill, races = load_model(args.assistant, args.device, torch.float32), SharedPrefill(original), []
    whole, short = args.new_tokens, min(SHORT, args.new_tokens)
    for race in (Race(temperature, batch) for batch in args.batches for temperature in TEMPERATURES):
        common = race.temperature, prefill
        race.ways["transformers, float32"] = by_transformers(original, *common), short
        race.ways["transformers, 16-bit"] = by_transformers(model, *common), short
        if race.batch == 1:  # these have no batches
            lookup = by_transformers(original, race.temperature, prompt_lookup_num_tokens=10)
            race.ways["transformers, prompt lookup"] = lookup, whole
            assisted = by_transformers(original, race.temperature, assistant_model=assistant)
            race.ways["transformers, assisted"] = assisted, short
            for way, engine in engines.items():
                count = whole if engine.draft_model else short
                race.ways[way] = llama_cpp_way.by_llama_cpp(engine, model, race.temperature), count
            race.absent = {} if engines else {"llama.cpp": llama_cpp_way.absence(model)}
        for way, drafter in {PLAIN: None, TREES: "auto", "specops, Token Recycling": "recycle"}.items():
            if drafter != "recycle" or args.device == "cuda":
                race.ways[way] = by_specops(model, drafter, race.temperature, race.texts[way]), whole
        races.append(race)
    return races


def worst_gap(original, prompt, tokens):
    """How far under transformers' best logit any of these tokens is, each after those before it."""
    with torch.inference_mode():
        ids = torch.tensor([[*prompt, *tokens]], device=original.device)
        logits = original(ids[:, :-1], logits_to_keep=len(tokens)).logits[0]
    return float((logits.amax(1) - logits.gather(1, ids[0, -len(tokens) :, None])[:, 0]).max())


def check_texts(races, original, is_exact):
    """Our greedy texts are transformers' own, but for ties. Our sampled ones depend on no drafter and no batch."""
    for temperature in TEMPERATURES:
        ways = [(way, texts) for race in races if race.temperature == temperature for way, texts in race.texts.items()]
        ours = [texts for way, texts in ways if way.startswith("specops")]
        distinct = {(prompt, tuple(tokens)) for texts in ours for prompt, tokens in texts.items()}
        print(
            f"At temperature {temperature}, our {len(ours)} ways give {len(distinct)} texts for {len(ours[0])} prompts."
        )
        if temperature:
            continue
        gap = max(worst_gap(original, *text) for text in distinct)
        print(f"No token of theirs is more than {gap:.2g} under transformers' best logit.")
        if is_exact and not gap < NEAR_TIE:
            raise ValueError(f"a text differs from transformers' by more than a tie: {gap}")
        for way, texts in ways:
            if not way.startswith("specops"):
                same = sum(tokens[:8] == ours[0][prompt][:8] for prompt, tokens in texts.items())
                print(f"{way}: {same} of {len(texts)} texts start as ours do.")
                if same < len(texts) * (0.9 if is_exact and "16-bit" not in way else 0.5):
                    raise ValueError(f"{way} does not decode this model")


def run(args, scratch):
    device, texts = torch.device(args.device), first_prompts(args.questions, args.prompts_per_task)
    if args.results:
        results.open_for(device, args.results)
    model, tokenizer = load_model(args.model, args.device), load_tokenizer(args.model)
    original, prompts = load_model(args.model, args.device, torch.float32), [encode(tokenizer, t) for _, t in texts]
    engines = {}
    if 1 in args.batches and not llama_cpp_way.absence(model):
        llama_cpp_way.write_gguf(model, tokenizer, path := scratch / "model.gguf")
        positions = max(map(len, prompts)) + args.new_tokens + 16
        for way, lookup in {"llama.cpp": False, "llama.cpp, prompt lookup": True}.items():
            engines[way] = llama_cpp_way.load(path, positions, lookup)
    races = make_races(args, model, original, engines)
    # The ways take turns, so that a busy moment on the machine slows them all.
    for batch in args.batches:
        for first in range(0, len(prompts), batch):
            print(f"batch {batch}: prompt {first + 1} of {len(prompts)}", file=sys.stderr)
            tasks = " and ".join(dict.fromkeys(task for task, _ in texts[first : first + batch]))
            for race in races:
                if race.batch == batch:
                    race.run(tasks, prompts[first : first + batch])
    rows = {row["title"]: row for row in (race.row(Path(args.model).name) for race in races)}
    print(f"{results.hardware(device)}\n\n{tables.decoding_tables(rows.values())}")
    check_texts(races, original, args.device == "cpu" or model.dtype == torch.float32)  # a GPU computes in 16 bits
    if args.results:
        results.save(device, args.results, {"decoding": rows})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--assistant", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for transformers")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--prompts-per-task", type=int, default=4)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--results", type=Path, metavar="FOLDER", help="keep the results in this folder")
    with tempfile.TemporaryDirectory() as folder:
        raise SystemExit(report_errors(lambda: run(parser.parse_args(), Path(folder))))

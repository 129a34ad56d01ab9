"""`python -m bench.spec_bench QUESTIONS.jsonl`: one model's speed on Spec-Bench's six tasks, beside its rivals'."""

import argparse
import collections
import contextlib
import functools
import itertools
import math
import sys
import time
from pathlib import Path

import torch

import specops
from bench import llama_cpp_rival, precisions, results, tables, transformers_rival
from bench.figures import figure, rate, speedup, token_seconds
from bench.llama_cpp_rival import LOOKED_UP, LlamaCpp
from bench.methods.comparing import first_prompts
from specops.cli.main import report_errors
from specops.comparison.comparison import take_turns
from specops.comparison.texts import first_difference
from specops.runtime.loading import encode, load_model, load_tokenizer

TEMPERATURES = {"greedy": 0.0, "temperature 0.8": 0.8}
PLAIN, EXACT, ROUNDED, GGUF = "plain", ("auto", "self", "recycle"), ("int8", "int4"), ("Q8_0", "Q4_0", "Q4_K_M")
CONTENDERS = *EXACT, *ROUNDED, *GGUF, "F16", "BF16", "transformers"
SHORT = 16  # tokens for the rivals without drafts, whose rate is steady. A shorter context can only favour them
BATCH = 8
LEAST_TO_CHECK = 6  # prompts: in fewer, a rounded model may by chance start every answer differently
# Ours, what it is set against, and the least ratio in all tasks and in any one.
RATIOS = [
    ("auto", (PLAIN,), None, 0.98),
    ("self", (PLAIN,), 1.6, 1.3),
    ("recycle", (PLAIN,), None, None),
    ("int8", ("Q8_0",), 1.3, None),
    ("int4", ("Q4_0", "Q4_K_M"), 1.3, None),
    ("auto", ("transformers",), 2, None),
]


class Subject:
    """The model, at each precision that is asked for."""

    def __init__(self, args):
        self.args, self.name = args, Path(args.model).name
        self.model, self.tokenizer = load_model(args.model, args.device), load_tokenizer(args.model)
        self.at = functools.cache(lambda kind: specops.quantize_model(self.model, kind) if kind else self.model)
        if self.chosen((*GGUF, "F16", "BF16")):
            llama_cpp_rival.require(self.model)

    def chosen(self, names):
        return [name for name in names if name in self.args.contenders]

    def worker(self, kind, positions):
        path = llama_cpp_rival.gguf_file(self.model, kind, self.args.gguf)
        return llama_cpp_rival.Worker(path, positions)

    def prompts(self, per_task):
        """Lists that have a (task, tokens) for each task."""
        tasks = itertools.groupby(first_prompts(self.args.questions, per_task), lambda each: each[0])
        return [*zip(*([(task, encode(self.tokenizer, text)) for _, text in own] for task, own in tasks), strict=False)]


class Round:
    """One batch of prompts. Our decoders of the same weights share its prefill, which is in no rate."""

    def __init__(self, plain, prompts, number):
        self.plain, self.prompts, self.number, self.conversations = plain, prompts, number, {}

    def requests(self, contender, new_tokens, temperature):
        options = dict(temperature=temperature, seed=self.number, **transformers_rival.UNFILTERED)
        if not isinstance(contender, specops.Decoder):
            return self.plain.admit(self.prompts, new_tokens, **options)
        if contender.model not in self.conversations:
            self.conversations[contender.model] = fresh = [specops.Conversation() for _ in self.prompts]
            specops.Decoder(contender.model, None).generate(self.prompts, 1, conversation=fresh)
        return contender.admit(self.prompts, new_tokens, conversation=self.conversations[contender.model], **options)

    def decode(self, contenders, *setting):
        """Each one's results, and for our exact ones, how many texts are plain decoding's or differ in each way."""
        requests = {name: self.requests(contender, *setting) for name, contender in contenders.items()}
        answers, texts = take_turns(contenders, requests, self.plain.model.device, self.number), {}
        for name in answers.keys() & EXACT:
            cases = zip(self.requests(self.plain, *setting), answers[PLAIN], answers[name], strict=True)
            found = [first_difference(self.plain, *each) for each in cases]
            texts[name] = collections.Counter(each.kind if each else "same" for each in found)
            if texts[name]["different"]:
                raise ValueError(f'the text with "{name}" is not that of plain decoding: {found}')
        return answers, texts


def contenders_of(subject, stack, positions):
    """A rival has several settings: what stands before the comma in their names is the same."""
    contenders = {PLAIN: specops.Decoder(subject.model, None)}
    contenders |= {name: specops.Decoder(subject.model, name) for name in subject.chosen(EXACT)}
    contenders |= {name: specops.Decoder(subject.at(name), "auto") for name in subject.chosen(ROUNDED)}
    for kind in subject.chosen(GGUF):
        worker = stack.enter_context(subject.worker(kind, positions + LOOKED_UP))
        contenders |= {kind: LlamaCpp(worker, most=SHORT), f"{kind}, lookup": LlamaCpp(worker, LOOKED_UP)}
    if subject.chosen(["transformers"]):
        contenders |= transformers_rival.at_its_best(subject.args.model, subject.args.device, SHORT)
    return contenders


def shown(name):
    if name.startswith(GGUF):
        return f"llama.cpp {name}"
    return name if name.startswith("transformers") else f"specops, {name}" + ", auto" * (name in ROUNDED)


def decoding_rows(model, setting, rounds):
    """The sections of a results file. Each round is a task, each contender's results, and the texts' counts."""
    names, tasks = [*rounds[0][1]], [*dict.fromkeys(task for task, _, _ in rounds)]

    def seconds(name, task):
        return [token_seconds(answers[name]) for own, answers, _ in rounds if task in (own, "all")]

    def totals(name, task):
        stats = sum(answers[name][0].stats for own, answers, _ in rounds if own == task)
        return stats.tokens, stats.steps, stats.seconds

    ratios, figures = {}, {}
    for ours, rivals, least, least_in_a_task in RATIOS:
        if ours not in names or not (settings := [name for name in names if name.split(",")[0] in rivals]):
            continue
        against = " and ".join(dict.fromkeys(name.split(",")[0] for name in settings))
        what, gains = f"{ours} over {against if rivals == (PLAIN,) else f'the best of {against}'}", {}
        for task in (*tasks, "all"):
            best = max((seconds(name, task) for name in settings), key=rate)
            gains[task] = speedup(seconds(ours, task), best)
        ratios[what] = {task: [each for each in gain if not math.isnan(each)] for task, gain in gains.items()}
        if least:
            figures |= figure(model, f"{what}, {setting}", gains["all"], least=least)
        if least_in_a_task:
            task = min(tasks, key=gains.get)
            note = f"{task}, {len(seconds(ours, task))} of the prompts"
            figures |= figure(model, f"{what}, {setting}, worst task", gains[task], least=least_in_a_task, note=note)
    note = f"{len(rounds)} prompts."
    for name in filter(rounds[0][2].get, names):
        counts = sum((texts[name] for _, _, texts in rounds), collections.Counter())
        note += (
            f" The texts with {name}, beside plain decoding's: {', '.join(f'{n} {how}' for how, n in counts.items())}."
        )
    ways = {shown(name): {task: totals(name, task) for task in tasks} for name in names}
    # Alone, "auto" has time for many more prompts. That run keeps a table of its own.
    title = f"{model}, {setting}" + ", auto alone" * ({*names} == {PLAIN, "auto"})
    row = dict(title=title, note=note, ways=ways, absent={}, ratios=ratios)
    return {"decoding": {title: row}, "figures": figures}


def decoding(subject):
    """It yields the results so far whenever every task has had another prompt."""
    args, rounds, numbers = subject.args, {setting: [] for setting in TEMPERATURES}, itertools.count()
    sweeps = subject.prompts(args.prompts_per_task)
    with contextlib.ExitStack() as stack:
        longest = max(len(prompt) for sweep in sweeps for _, prompt in sweep)
        contenders = contenders_of(subject, stack, longest + args.new_tokens)
        for sweep in sweeps:
            for task, prompt in sweep:
                print(f"{time.strftime('%X')} {task}, {len(prompt)} tokens", file=sys.stderr)
                latest = Round(contenders[PLAIN], [prompt], next(numbers))
                for setting, temperature in TEMPERATURES.items():
                    rounds[setting].append((task, *latest.decode(contenders, args.new_tokens, temperature)))
            yield from (decoding_rows(subject.name, *each) for each in rounds.items())
    check_rivals([answers for _, answers, _ in rounds["greedy"]])
    if subject.chosen(["transformers"]) and args.device == "cpu":  # a GPU computes in 16 bits
        pairs = zip(itertools.chain(*sweeps), rounds["greedy"], strict=True)
        texts = [(prompt, answers[PLAIN][0].tokens) for (_, prompt), (_, answers, _) in pairs]
        transformers_rival.check_greedy_texts(args.model, texts)


def check_rivals(rounds):
    """Rounded weights give other texts, so this only catches a wrong model. The part "kl" is the finer check."""
    for name in rounds[0] if len(rounds) >= LEAST_TO_CHECK else ():
        if not any(answers[name][0].tokens[0] == answers[PLAIN][0].tokens[0] for answers in rounds):
            raise ValueError(f"{shown(name)} does not decode this model: no greedy answer starts as ours does")


def batches(subject):
    """Each job gets new decoders, so that all that "auto" spends on finding its tree's size is counted."""
    args, model = subject.args, subject.model
    prompts = [prompt for sweep in subject.prompts(BATCH * args.jobs) for _, prompt in sweep][: BATCH * args.jobs]
    seconds = collections.defaultdict(lambda: ([], []))
    for number, first in enumerate(range(0, len(prompts), BATCH)):
        latest, figures = Round(specops.Decoder(model, None), prompts[first : first + BATCH], number), {}
        for length, (setting, temperature) in itertools.product(args.job_tokens, TEMPERATURES.items()):
            decoders = {"auto": specops.Decoder(model, "auto"), PLAIN: specops.Decoder(model, None)}
            answers, _ = latest.decode(decoders, length, temperature)
            what = f"batch {BATCH}, auto over plain, jobs of {length} tokens, {setting}"
            for own, name in zip(seconds[what], decoders, strict=True):
                own.append(token_seconds(answers[name]))
            note = "tokens a second: {:.1f} and {:.1f}".format(*map(rate, seconds[what]))
            figures |= figure(subject.name, what, speedup(*seconds[what]), least=0.98, note=note)
        yield {"figures": figures}


PARTS = {each.__name__: each for each in (decoding, precisions.prefill, batches, precisions.products, precisions.kl)}


@torch.no_grad()
def run(args):
    device, measured = torch.device(args.device), collections.defaultdict(dict)
    if args.results:
        results.open_for(device, args.results)  # a bad file is refused before the work
    subject = Subject(args)
    for sections in itertools.chain.from_iterable(PARTS[part](subject) for part in args.parts):
        for section, rows in sections.items():
            measured[section] |= rows
        if args.results:
            results.save(device, args.results, sections)
    print(f"{results.hardware(device)}\n\n{tables.all_tables(measured)}")


def parser():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    flags.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    flags.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    default = [name for name in CONTENDERS if name not in ("recycle", "transformers")]
    flags.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=default)
    flags.add_argument("--prompts-per-task", type=int, default=3)
    flags.add_argument("--new-tokens", type=int, default=64)
    flags.add_argument("--jobs", type=int, default=3, help=f"of {BATCH} prompts")
    flags.add_argument("--job-tokens", type=int, nargs="+", default=[32, 96])
    flags.add_argument(
        "--gguf", type=Path, default=Path("build/gguf"), metavar="FOLDER", help="keeps llama.cpp's files"
    )
    flags.add_argument("--results", type=Path, metavar="FOLDER", help="keep the results in this folder")
    return flags


if __name__ == "__main__":
    raise SystemExit(report_errors(lambda: run(parser().parse_args())))

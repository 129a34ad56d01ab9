"""`python -m bench.spec_bench QUESTIONS.jsonl`: exactness and speed on the first prompts of Spec-Bench's six tasks."""

import itertools
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch

import specops
from bench import llama_cpp_rival, results, tables
from bench.methods import race
from bench.transformers_rival import UNFILTERED, SharedPrefill, Transformers
from specops.cli.main import report_errors
from specops.comparison import PLAIN, Comparison
from specops.runtime.loading import load_model, load_tokenizer

TREES = "specops, trees"
TEMPERATURES = (0.0, 0.8)
SHORT = 24  # tokens for the rivals that take longest. A shorter context can only favour those without drafts
NEAR_TIE, ROUGH_TIE = 1e-4, 1.0  # in logits. Rivals may compute in 16 bits


def rivals_by_batch(args, model, original, prompts, scratch):
    prefill, assistant = SharedPrefill(original), load_model(args.assistant, args.device, torch.float32)
    batched = {"transformers, float32": original, "transformers, 16-bit": model}
    batched = {name: Transformers(each, SHORT, prefill) for name, each in batched.items()}
    single = {
        "transformers, prompt lookup": Transformers(original, prompt_lookup_num_tokens=10),
        "transformers, assisted": Transformers(original, SHORT, assistant_model=assistant),
    }
    if 1 in args.batches and not llama_cpp_rival.absence(model):
        llama_cpp_rival.write_gguf(model, load_tokenizer(args.model), path := scratch / "model.gguf")
        positions = max(map(len, prompts)) + args.new_tokens + 16
        single["llama.cpp"] = llama_cpp_rival.LlamaCpp(path, positions, most=SHORT)
        single["llama.cpp, prompt lookup"] = llama_cpp_rival.LlamaCpp(path, positions, lookup=True)
    return {batch: batched | (single if batch == 1 else {}) for batch in args.batches}


def row(comparison, batch, temperature, model_name):
    names = {name: name for name in comparison.others if not name.startswith("specops")} | {"specops, plain": PLAIN}
    names |= {name: name for name in comparison.others}
    rates = {shown: comparison.stats(name).tokens_per_second for shown, name in names.items()}
    families = {"transformers": "the fastest of transformers", "specops, plain": "our plain decoding"}
    gains = [
        f"{rates[TREES] / max(own):.2f}x {title}"
        for family, title in (families | {"llama": "llama.cpp's best"}).items()
        if (own := [rate for name, rate in rates.items() if name.startswith(family)])
    ]
    ways = {shown: {} for shown in names}
    for (shown, name), task in itertools.product(names.items(), comparison.categories):
        stats = comparison.stats(name, task)
        ways[shown][task] = stats.tokens, round(stats.passes), stats.seconds
    title = f"Batch {batch}, " + (f"temperature {temperature}" if temperature else "greedy")
    absent = {"llama.cpp": why} if batch == 1 and (why := llama_cpp_rival.absence(comparison.plain.model)) else {}
    return dict(title=title, note=f"{model_name}. Trees are {', '.join(gains)}.", ways=ways, absent=absent)


@torch.inference_mode()
def worst_gap(original, prompt, tokens):
    """How far under transformers' best logit any of these tokens is, each after those before it."""
    ids = torch.tensor([[*prompt, *tokens]], device=original.device)
    logits = original(ids[:, :-1], logits_to_keep=len(tokens)).logits[0]
    return float((logits.amax(1) - logits.gather(1, ids[0, -len(tokens) :, None])[:, 0]).max())


def check_greedy_texts(rounds, original, is_exact):
    """Ours are transformers' own, but for ties. The rivals' part from ours only where it is close."""
    texts, gaps = set(), defaultdict(list)
    for prompts, (answers, differences) in rounds:
        for name in (PLAIN, TREES):
            texts.update(zip(map(tuple, prompts), (tuple(each.tokens) for each in answers[name]), strict=True))
        for name, own in differences.items():
            gaps[name] += [each.gap if each else 0 for each in own]
    gap = max(worst_gap(original, *text) for text in texts)
    print(f"No token of our {len(texts)} greedy texts is more than {gap:.2g} under transformers' best logit.")
    if is_exact and not gap < NEAR_TIE:
        raise ValueError(f"a text differs from transformers' by more than a tie: {gap}")
    for name, own in gaps.items():
        print(f"{name}: {own.count(0)} of {len(own)} texts are plain decoding's; the widest gap is {max(own):.2g}.")
        if sum(gap > ROUGH_TIE for gap in own) > len(own) / 10:
            raise ValueError(f"{name} does not decode this model")


def run(args, scratch):
    device = torch.device(args.device)
    tasks = [task for task, _ in race.first_prompts(args.questions, args.prompts_per_task)]
    if args.results:
        results.open_for(device, args.results)
    model, original = load_model(args.model, args.device), load_model(args.model, args.device, torch.float32)
    drafters = {TREES: "auto"} | ({"specops, Token Recycling": "recycle"} if args.device == "cuda" else {})
    prompts, comparisons, greedy = race.prompts_of(args), {}, []
    for batch, rivals in rivals_by_batch(args, model, original, prompts, scratch).items():
        for temperature in TEMPERATURES:
            ours = {name: specops.Decoder(model, drafter, share=True) for name, drafter in drafters.items()}
            comparisons[batch, temperature] = Comparison(model, rivals | ours, warm_up=False, share=True)
        for first, temperature in itertools.product(range(0, len(prompts), batch), TEMPERATURES):
            print(f"batch {batch}, temperature {temperature}: prompt {first + 1} of {len(prompts)}", file=sys.stderr)
            own, comparison = prompts[first : first + batch], comparisons[batch, temperature]
            requests = comparison.plain.admit(own, args.new_tokens, temperature=temperature, seed=0, **UNFILTERED)
            latest = comparison.add_round(requests, " and ".join(dict.fromkeys(tasks[first : first + batch])))
            race.check_texts(comparison, drafters)
            greedy += [] if temperature else [(own, latest)]
    rows = [row(comparison, *setting, Path(args.model).name) for setting, comparison in comparisons.items()]
    print(f"{results.hardware(device)}\n\n{tables.decoding_tables(rows)}")
    check_greedy_texts(greedy, original, args.device == "cpu" or model.dtype == torch.float32)  # a GPU uses 16 bits
    if args.results:
        results.save(device, args.results, {"decoding": {each["title"]: each for each in rows}})


if __name__ == "__main__":
    parser = race.parser(__doc__, new_tokens=128, prompts_per_task=4)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--results", type=Path, metavar="FOLDER", help="keep the results in this folder")
    with tempfile.TemporaryDirectory() as folder:
        raise SystemExit(report_errors(lambda: run(parser.parse_args(), Path(folder))))

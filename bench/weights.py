"""`python -m bench.weights QUESTIONS.jsonl`: what 8- and 4-bit weights gain and lose, on a CPU."""

import argparse
import collections
import functools
import statistics
import time
from pathlib import Path

import torch

import specops
from bench import rates
from specops.cli.prompts import read_prompts
from specops.runtime.admission import admit
from specops.runtime.loading import encode, load_model, load_tokenizer

ROWS = (1, 4, 8, 16, 64)
TEXT_TOKENS, NEW_TOKENS = 512, 48


def spread(items, count):
    return items[:: max(len(items) // count, 1)][:count]


def in_turns(jobs, rounds):
    """Each job's median seconds. They take turns, so that a slow spell of the machine meets all of them."""
    seconds = collections.defaultdict(list)
    for _ in range(rounds):
        for name, job in jobs.items():
            began = time.perf_counter()
            job()
            seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(each) for name, each in seconds.items()}


def products(model):
    """Every matrix of the model once, in order, against the time to read that many bytes."""
    layers = [module for module in model.modules() if hasattr(module, "in_features")]
    inputs = {size: torch.randn(max(ROWS), size) for size in {layer.in_features for layer in layers}}

    def multiply(calls):
        for call in calls:
            specops.linear(*call)

    calls = {rows: [(inputs[layer.in_features][:rows], layer.weight) for layer in layers] for rows in ROWS}
    seconds = in_turns({rows: functools.partial(multiply, each) for rows, each in calls.items()}, 5)
    floor = sum(layer.weight.nbytes for layer in layers) / rates.measure(model.device).read
    more = ", ".join(f"{rows} rows {seconds[rows] / seconds[1]:.2f}x" for rows in ROWS[1:])
    return f"products: one row {1000 * seconds[1]:.1f} ms, {seconds[1] / floor:.2f}x the floor; of that, {more}"


def prefill(model, text):
    (seconds,) = in_turns({"prefill": lambda: specops.Session(model).sync({0: text})}, 3).values()
    return f"prefill of {len(text)} tokens: {len(text) / seconds:.0f} tokens a second"


def decoding(model, prompts):
    decoders = {"plain": specops.Decoder(model, None), "auto": specops.Decoder(model, share=True)}
    pairs = [[decoder.generate([prompt], NEW_TOKENS)[0] for decoder in decoders.values()] for prompt in prompts]
    speeds = [sum((result.stats for result in results), specops.Stats()) for results in zip(*pairs, strict=True)]
    same = sum(plain.tokens == drafted.tokens for plain, drafted in pairs)
    return f"decoding: plain {speeds[0]}; auto {speeds[1]}; {same} of {len(pairs)} texts are the same"


def log_probabilities(model, texts):
    forward = functools.partial(admit(model).by_itself, model, use_cache=False)
    return torch.cat([forward(torch.tensor([text])).logits[0].log_softmax(1) for text in texts])


def divergence(ours, exact):
    mean = (exact.exp() * (exact - ours)).sum(1).mean()
    return f"mean KL {mean:.5f}; the same best token at {(ours.argmax(1) == exact.argmax(1)).float().mean():.1%}"


@torch.no_grad()
def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's, or any prompts of which some have 512 tokens")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--count", type=int, default=4, help="of prompts to decode, and of texts to score")
    parser.add_argument("--kl", action="store_true", help="measure the distance from the model, and no speed")
    args = parser.parse_args(arguments)
    model, tokenizer = load_model(args.model), load_tokenizer(args.model)
    questions = [prompt.text for prompt in read_prompts(args.questions)]
    if not (texts := [each[:TEXT_TOKENS] for each in map(tokenizer.encode, questions) if len(each) >= TEXT_TOKENS]):
        parser.error(f"no prompt has {TEXT_TOKENS} tokens")
    texts, prompts = spread(texts, args.count), [encode(tokenizer, each) for each in spread(questions, args.count)]
    exact = log_probabilities(model, texts) if args.kl else None
    for weights in ("int8", "int4"):
        began, rounded = time.perf_counter(), specops.quantize_model(model, weights)
        print(f"{weights}: rounded in {time.perf_counter() - began:.1f} s", flush=True)
        if args.kl:
            lines = [divergence(log_probabilities(rounded, texts), exact)]
        else:
            lines = [products(rounded), prefill(rounded, texts[0]), decoding(rounded, prompts)]
        print(*(f"  {line}" for line in lines), sep="\n", flush=True)


if __name__ == "__main__":
    main()

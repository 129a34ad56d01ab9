"""The parts of `spec_bench` that decode nothing: the prefill, the products and the KL divergence, at each precision."""

import contextlib
import functools
import tempfile
import time

import numpy
import torch

import specops
from bench import rates
from bench.figures import figure, rate, speedup
from specops.cli.prompts import read_prompts

TEXT_TOKENS, TEXTS, ROUNDS = 512, 4, 3
TYPES = {None: ("F16", "BF16"), "int8": ("Q8_0",), "int4": ("Q4_0", "Q4_K_M")}  # llama.cpp's, for each of our weights
FOUR_ROWS = {"int8": 1.15, "int4": 1.5}  # their most time, over one row's


def long_texts(subject):
    texts = (subject.tokenizer.encode(prompt.text) for prompt in read_prompts(subject.args.questions))
    if not (texts := [text[:TEXT_TOKENS] for text in texts if len(text) >= TEXT_TOKENS]):
        raise ValueError(f"no prompt of {subject.args.questions} has {TEXT_TOKENS} tokens")
    return texts[:: max(len(texts) // TEXTS, 1)][:TEXTS]


def timed(job, *arguments):
    began = time.perf_counter()
    job(*arguments)
    return time.perf_counter() - began


def in_turns(jobs, rounds):
    """Each job gives its own seconds. They come back as rounds of one token, for `speedup`."""
    seconds = [[job() for job in jobs.values()] for _ in range(rounds)]
    return {name: [[each] for each in own] for name, own in zip(jobs, zip(*seconds, strict=True), strict=True)}


def prefill(subject):
    text = long_texts(subject)[0]
    for weights in (None, *subject.chosen(FOUR_ROWS)):
        if not (kinds := subject.chosen(TYPES[weights])):
            continue
        with contextlib.ExitStack() as stack:
            read = functools.partial(lambda model, text: specops.Session(model).sync({0: text}), subject.at(weights))
            read(text[:64])  # the weights come into memory
            workers = {kind: stack.enter_context(subject.worker(kind, TEXT_TOKENS)) for kind in kinds}
            jobs = {kind: functools.partial(worker, "prefill", text) for kind, worker in workers.items()}
            seconds = in_turns({"ours": functools.partial(timed, read, text)} | jobs, ROUNDS)
        best, what = max(kinds, key=lambda kind: rate(seconds[kind])), f"prefill of {TEXT_TOKENS} tokens"
        listed = ", ".join(f"{name} {TEXT_TOKENS * rate(own):.0f}" for name, own in seconds.items())
        what, gain = f"{what}, {weights or '16 bits'} over llama.cpp", speedup(seconds["ours"], seconds[best])
        yield {"figures": figure(subject.name, what, gain, least=1, note=f"tokens a second: {listed}")}


def products(subject):
    """Every matrix of the model once, in order, against the time to read that many bytes."""

    def multiply(calls):
        for call in calls:
            specops.linear(*call)

    for weights in subject.chosen(FOUR_ROWS):
        layers = [module for module in subject.at(weights).modules() if hasattr(module, "in_features")]
        size = sum(layer.weight.nbytes for layer in layers)
        calls = {rows: [(torch.randn(rows, each.in_features), each.weight) for each in layers] for rows in (1, 4)}
        jobs = {rows: functools.partial(timed, multiply, own) for rows, own in calls.items()}
        jobs["floor"] = lambda size=size: size / rates.measure(subject.model.device).read
        seconds, what = in_turns(jobs, 2 * ROUNDS), f"the time of the {weights} products"
        one, four = speedup(seconds["floor"], seconds[1]), speedup(seconds[1], seconds[4])
        rows = figure(subject.name, f"{what}, one row over the floor", one, most=1.2)
        yield {"figures": rows | figure(subject.name, f"{what}, four rows over one", four, most=FOUR_ROWS[weights])}


def kl(subject):
    """The mean divergence from the 16-bit model, over every position of a few long prompts."""
    texts = long_texts(subject)

    def our_logits(weights):
        session = specops.Session(subject.at(weights))
        return (session.forward({0: specops.Draft(text)}).logits for text in texts)

    def their_logits(kind):
        with subject.worker(kind, TEXT_TOKENS) as worker, tempfile.TemporaryDirectory() as folder:
            for text in texts:
                worker("save_logits", text, path := f"{folder}/logits.npy")
                yield torch.from_numpy(numpy.load(path))

    def divergence(logits):
        pairs = zip(exact, logits, strict=True)
        return numpy.mean([(one.exp() * (one - other.log_softmax(1))).sum(1).mean().item() for one, other in pairs])

    exact = [logits.log_softmax(1) for logits in our_logits(None)]
    for weights in subject.chosen(FOUR_ROWS):
        theirs = {kind: divergence(their_logits(kind)) for kind in subject.chosen(TYPES[weights])}
        ours, kind = divergence(our_logits(weights)), TYPES[weights][0]
        note = "nats: " + ", ".join(f"{name} {mean:.3g}" for name, mean in ({"ours": ours} | theirs).items())
        ratio = ours / theirs.get(kind, numpy.nan)
        yield {"figures": figure(subject.name, f"mean KL, {weights} over {kind}", ratio, most=1.1, note=note)}

"""A step of the loop on a random model of Llama-3 8B's shape, beside a step of transformers, which emits one token."""

import functools
from functools import partial

import torch

import specops
from bench.gpu.trial import Trial
from bench.transformers_rival import Transformers

LLAMA_8B = dict(
    vocab_size=128_256, hidden_size=4096, intermediate_size=14_336, num_hidden_layers=32, num_attention_heads=32,
    num_key_value_heads=8, max_position_embeddings=8192,
)  # fmt: skip
TINY = LLAMA_8B | dict(
    vocab_size=512, hidden_size=128, intermediate_size=64, num_hidden_layers=2, num_attention_heads=8
)
PROMPT, NEW_TOKENS = {"cuda": 512, "cpu": 8}, {"cuda": 64, "cpu": 8}
NODES, RIGHT_NODES = 32, (2, 5, 12)  # a binary tree; the path is off its first branch, so that the cache is compacted
MOST_RUNS = 6
MOST_GAP = 0.5  # in standard deviations of the logits. bfloat16 parts the texts at ties; a wrong token is about 4


@functools.lru_cache(maxsize=1)
def random_model(device, layers=None):
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = (LLAMA_8B if device.type == "cuda" else TINY) | ({"num_hidden_layers": layers} if layers else {})
    config = LlamaConfig(**sizes, bos_token_id=None, eos_token_id=None)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def prompt_for(model):
    return list(range(PROMPT[model.device.type]))


class FixedTree(specops.Drafter):
    """It costs nothing, so a step's time is the target's. Once it has seen the text, three of its drafts are right."""

    def __init__(self):
        self.text = []

    def propose(self, requests):
        [request], tokens = requests, [0] * NODES
        for node, token in zip(RIGHT_NODES, self.text[len(request.tokens) :], strict=False):
            tokens[node] = token
        return [specops.Draft(tokens[1:], [node // 2 - 1 for node in range(NODES - 1)])]


DRAFTERS = {
    f"{NODES} nodes": FixedTree,
    "no drafts": lambda: None,
    '"auto"': lambda: "auto",
    '"recycle"': lambda: "recycle",
}


@torch.inference_mode()
def check_text(model, tokens):
    prompt = prompt_for(model)
    ids = torch.tensor([prompt + tokens], device=model.device)
    logits = model(ids[:, :-1], logits_to_keep=len(tokens)).logits[0].float()
    gap = float(((logits.amax(1) - logits.gather(1, ids[0, len(prompt) :, None])[:, 0]) / logits.std(1)).max())
    if not gap < MOST_GAP:
        raise AssertionError(f"a token is {gap:.2g} standard deviations under transformers' best")


def decode(model, drafter, **options):
    """The speed of the first run that is warm and captures no graph; and the count of replays."""
    decoder, prompt = specops.Decoder(model, drafter, **options), prompt_for(model)
    decoder.graphs.shares = False  # as in a long job, where each common size has its own graph
    for run in range(MOST_RUNS):
        captures = decoder.graphs.captures
        (result,) = decoder.generate([prompt], NEW_TOKENS[model.device.type])
        if isinstance(drafter, FixedTree):
            drafter.text = prompt + result.tokens
        if run and decoder.graphs.captures == captures:
            break
    check_text(model, result.tokens)
    return result.stats, decoder.graphs


def first_call(model, drafter):
    """What a new decoder adds to compiled kernels, as in each `model.generate`."""
    decoder = specops.Decoder(model, drafter)
    (result,) = decoder.generate([prompt_for(model)], NEW_TOKENS[model.device.type])
    check_text(model, result.tokens)
    step, captures = 1e6 * result.stats.seconds / result.stats.steps, decoder.graphs.captures
    return f"a new decoder's first call: {step:,.0f} µs a step, graphs captured: {captures}"


def time_ours(device, name, layers=None):
    model = random_model(device, layers)
    weights = sum(each.nbytes for each in model.parameters()) - model.get_input_embeddings().weight.nbytes
    measured = {"work": {"read": weights}}
    for mode in ("eager", "graph") if device.type == "cuda" else ("eager",):
        speed, graphs = decode(model, DRAFTERS[name](), graphs=mode == "graph")
        measured[mode] = speed.seconds / speed.steps
    unreplayed = [f"{steps} steps ran eagerly: {why}" for why, steps in graphs.eager.items() if mode == "graph"]
    unfused = [] if specops.Session(model).architecture.fused else ["its layers are not fused"]
    notes = f"{speed.tokens / speed.steps:.1f} tokens a step", first_call(model, DRAFTERS[name]())
    return measured | {"note": "; ".join([*notes, *unreplayed, *unfused])}


@functools.cache
def time_transformers(device, is_compiled, layers=None):
    """With a static cache, it compiles the step and replays it as a graph."""
    model = random_model(device, layers)
    rival = Transformers(model, **({"cache_implementation": "static"} if is_compiled else {}))
    for _ in range(3):
        rival.run([request := specops.Request(0, prompt_for(model), PROMPT[device.type], NEW_TOKENS[device.type])])
    speed = request.result.stats
    return {"graph" if is_compiled else "eager": speed.seconds / speed.steps}


def trials(device):
    """The check takes two layers, which need the same kernels as all. A timing is checked again."""
    model, target = ("Llama-3 8B", {"share": 1 / 1.25}) if device.type == "cuda" else ("tiny", {})
    rows = {
        name: partial(Trial, family="loop", op="Decoder", shape=f"{model}, a step, {name}", seconds=120)
        for name in DRAFTERS
    }

    def passes(job, *arguments, layers=2):
        return dict(check=partial(job, device, *arguments, layers), time=partial(job, device, *arguments))

    for name, trial in rows.items():
        yield trial(target=target, **passes(time_ours, name))
        yield trial(contender="transformers", **passes(time_transformers, False))
    if device.type == "cuda":
        # It compiles for minutes, anew for each depth. So the check takes the whole model, if memory allows.
        layers = None if torch.cuda.get_device_properties(device).total_memory > 64 << 30 else 2
        for trial in rows.values():
            yield trial(contender="transformers, compiled", **passes(time_transformers, True, layers=layers))

"""The ways of decoding that the demo and the Spec-Bench run compare.

A way takes a batch of prompts, a number of tokens and a `Timer`, which it hands each pass's tokens.
"""

import copy

import torch

import specops
from specops.runtime.sampling import checkpoint_options

NEAR_TIE = 1e-4
PAD = 0
UNFILTERED = dict(top_k=0, top_p=1.0, repetition_penalty=1.0)  # whatever the checkpoint sets, as for the rivals


class Streamer:
    """Hands transformers' tokens to a timer. The first call brings the prompt."""

    def __init__(self, timer, is_batch):
        self.timer, self.is_batch, self.started = timer, is_batch, False

    def put(self, tokens):
        if self.started:
            self.timer.add([token for token in tokens.flatten().tolist() if token != PAD or not self.is_batch])
        self.started = True

    def end(self):
        pass


def end_tokens(model):
    return checkpoint_options(model, model.config.get_text_config().vocab_size)["stop_tokens"]


def padded(prompts, device):
    longest = max(map(len, prompts))
    ids = torch.tensor([[PAD] * (longest - len(prompt)) + prompt for prompt in prompts], device=device)
    return ids, (torch.arange(longest, device=device) >= longest - ids.new_tensor([*map(len, prompts)])[:, None]).long()


class SharedPrefill:
    """transformers' cache after all but the prompts' last tokens. Prefills are not timed, so its ways share one.

    Those with drafts cannot: they would read the whole prompt again, after the cache.
    """

    def __init__(self, model):
        self.model, self.prompts, self.cache = model, None, None

    def __call__(self, prompts, dtype):
        from transformers import DynamicCache

        if prompts != self.prompts:
            ids, mask = (tensor[:, :-1] for tensor in padded(prompts, self.model.device))
            self.prompts, self.cache = prompts, DynamicCache(config=self.model.config)
            with torch.no_grad():
                self.model.base_model(ids, mask, (mask.cumsum(1) - 1).clamp(min=0), self.cache)
        cache = copy.deepcopy(self.cache)
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys.to(dtype), layer.values.to(dtype)
        return cache


def by_transformers(model, temperature=0.0, prefill=None, **options):
    sampling = dict(temperature=temperature, top_k=0, top_p=1.0) if temperature else {}

    def decode(prompts, count, timer):
        torch.manual_seed(0)
        ids, mask = padded(prompts, model.device)
        shared = {"cache": prefill(prompts, model.dtype)} if prefill else {}
        model.generate(
            ids, attention_mask=mask, max_new_tokens=count, streamer=Streamer(timer, len(prompts) > 1),
            do_sample=temperature > 0, repetition_penalty=1.0, pad_token_id=PAD, **sampling, **shared, **options,
        )  # fmt: skip
        return timer

    return decode


def passes(model, decoder, prompts, count, temperature=0.0, texts=None):
    """Yields each pass's tokens, the prefill's first. `texts` is a dict that gets each prompt's new tokens."""
    stops, outputs, waiting, run = end_tokens(model), [[] for _ in prompts], len(prompts), []
    for index, tokens in decoder.stream(prompts, count, temperature=temperature, seed=0, **UNFILTERED):
        outputs[index] += tokens
        run, waiting = run + tokens, waiting - 1
        if not waiting:
            yield run
            run, waiting = [], sum(len(output) < count and output[-1] not in stops for output in outputs)
    if texts is not None:
        texts.update(zip(map(tuple, prompts), outputs, strict=True))


def by_specops(model, drafter, temperature=0.0, texts=None):
    decoder = specops.Decoder(model, drafter, share=True)  # as the command does

    def decode(prompts, count, timer):
        for run in passes(model, decoder, prompts, count, temperature, texts):
            timer.add(run)
        return timer

    return decode


def gap_at_first_difference(model, prompt, expected, tokens):
    """None if they are the same; else how far apart `model` puts the two tokens' logits where they part."""
    at = next((i for i, (a, b) in enumerate(zip(expected, tokens, strict=False)) if a != b), None)
    if at is None:
        return None if len(expected) == len(tokens) else float("inf")
    with torch.inference_mode():
        logits = model(torch.tensor([prompt + expected[:at]], device=model.device), logits_to_keep=1).logits[0, -1]
    return abs(logits[expected[at]] - logits[tokens[at]]).item()

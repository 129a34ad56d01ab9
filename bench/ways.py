"""The ways of decoding that the demo and the Spec-Bench run compare, each timed after its prefill."""

import torch

import specops
from specops.cli.display import Timer

NEAR_TIE = 1e-4


class Streamer:
    """Hands transformers' tokens to a timer. The first call brings the prompt."""

    def __init__(self, timer):
        self.timer, self.started = timer, False

    def put(self, tokens):
        if self.started:
            self.timer.add(tokens.flatten().tolist())
        self.started = True

    def end(self):
        pass


def by_transformers(model, **options):
    def decode(prompt, count, timer=None):
        timer, ids = timer or Timer(), torch.tensor([prompt], device=model.device)
        model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, streamer=Streamer(timer),
            do_sample=False, repetition_penalty=1.0, pad_token_id=0, **options,
        )  # fmt: skip
        return timer

    return decode


def by_specops(model, drafter):
    decoder = specops.Decoder(model, drafter)
    return lambda prompt, count, timer=None: (timer or Timer()).follow(decoder.stream([prompt], count))


def gap_at_first_difference(model, prompt, expected, tokens):
    """None if they are the same; else how far apart `model` puts the two tokens' logits where they part."""
    at = next((i for i, (a, b) in enumerate(zip(expected, tokens, strict=False)) if a != b), None)
    if at is None:
        return None if len(expected) == len(tokens) else float("inf")
    with torch.inference_mode():
        logits = model(torch.tensor([prompt + expected[:at]], device=model.device), logits_to_keep=1).logits[0, -1]
    return abs(logits[expected[at]] - logits[tokens[at]]).item()

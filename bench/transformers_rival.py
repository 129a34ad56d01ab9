"""transformers' `generate` as a contender in a comparison."""

import copy
import math
import timeit
from types import SimpleNamespace

import torch

from specops.comparison import Stopwatch
from specops.runtime.loading import load_model

UNFILTERED = dict(top_k=0, top_p=1.0, repetition_penalty=1.0)  # for every contender, whatever the checkpoint sets
LOOKED_UP = 4  # tokens a pass
NEAR_TIE = 1e-4  # in logits
EXPERTS = ("eager", "grouped_mm")  # "batched_mm" copies an expert for each of its tokens: too much for a long prompt


class Transformers:
    """It cancels a request after `most` tokens. `options` are those of `generate`."""

    def __init__(self, model, most=math.inf, prefill=None, experts=None, **options):
        self.model, self.most, self.prefill, self.experts, self.options = model, most, prefill, experts, options

    def run(self, requests, show=lambda: None):
        self.model.set_experts_implementation(self.experts)
        prompts, temperature = [each.tokens.copy() for each in requests], requests[0].sampling.temperature
        options = self.options | ({"cache": self.prefill(prompts)} if self.prefill else {})
        options |= dict(do_sample=True, temperature=temperature, **UNFILTERED) if temperature else {"do_sample": False}
        ids, mask = padded(prompts, self.model.device)

        def put(tokens):
            stopwatch.add(tokens.view(len(requests), -1).tolist())
            show()
            stopwatch.restart()

        torch.manual_seed(0)
        streamer = SimpleNamespace(put=lambda prompt: setattr(streamer, "put", put), end=lambda: None)
        options |= dict(max_new_tokens=min(requests[0].room, self.most), repetition_penalty=1.0, pad_token_id=0)
        stopwatch = Stopwatch(requests)
        self.model.generate(ids, attention_mask=mask, streamer=streamer, **options)
        for request in requests:
            request.finish("cancelled")  # unless it has a reason already


def at_its_best(name, device, most):
    """Plain decoding of up to `most` tokens, and prompt lookup, by title. A trial finds the fastest setting of each."""
    models = {model.dtype: model for model in (load_model(name, device, each) for each in (torch.float32, "auto"))}
    has_experts = any(part.endswith(".experts") for part, _ in models[torch.float32].named_modules())
    settings = [(model, each) for model in models.values() for each in (EXPERTS if has_experts else [None])]

    def fastest(rows):
        model, experts = min(settings, key=lambda setting: _pass_seconds(*setting, rows))
        return (
            ", ".join(filter(None, ["transformers", str(model.dtype).removeprefix("torch."), experts])),
            model,
            experts,
        )

    title, model, experts = fastest(1)
    contenders = {title: Transformers(model, most, SharedPrefill(model), experts)}
    title, model, experts = fastest(1 + LOOKED_UP)
    return contenders | {f"{title}, lookup": Transformers(model, experts=experts, prompt_lookup_num_tokens=LOOKED_UP)}


@torch.no_grad()
def _pass_seconds(model, experts, rows):
    model.set_experts_implementation(experts)
    ids = torch.arange(rows, device=model.device)[None]
    return min(timeit.repeat(lambda: model(ids).logits[0, 0, 0].item(), number=1, repeat=3))


@torch.no_grad()
def check_greedy_texts(name, texts):
    """Each (prompt, tokens) must be transformers' own in float32 on a CPU, but for ties."""
    model = load_model(name, dtype=torch.float32)
    for prompt, tokens in texts:
        logits = model(torch.tensor([[*prompt, *tokens[:-1]]]), logits_to_keep=len(tokens)).logits[0]
        gap = float((logits.amax(1) - logits[range(len(tokens)), [*tokens]]).max())
        if not gap < NEAR_TIE:
            raise ValueError(f"a greedy token of ours is {gap:.2g} under transformers' best logit")


def padded(prompts, device):
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts], device=device)
    return ids, (torch.arange(longest, device=device) >= longest - ids.new_tensor([*map(len, prompts)])[:, None]).long()


class SharedPrefill:
    """transformers' cache after all but the prompts' last tokens. Where prefills are not reported, one serves all.

    Those with drafts cannot: they would read the whole prompt again, after the cache.
    """

    def __init__(self, model):
        self.model, self.prompts, self.cache = model, None, None

    def __call__(self, prompts):
        from transformers import DynamicCache

        if prompts != self.prompts:
            ids, mask = (tensor[:, :-1] for tensor in padded(prompts, self.model.device))
            self.prompts, self.cache = prompts, DynamicCache(config=self.model.config)
            with torch.no_grad():
                positions = (mask.cumsum(1) - 1).clamp(min=0)
                self.model.base_model(ids, attention_mask=mask, position_ids=positions, cache=self.cache)
        return copy.deepcopy(self.cache)

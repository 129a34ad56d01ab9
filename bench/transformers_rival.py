"""transformers' `generate` as a contender in a comparison."""

import copy
import math
from types import SimpleNamespace

import torch

from specops.comparison import Stopwatch

UNFILTERED = dict(top_k=0, top_p=1.0, repetition_penalty=1.0)  # for every contender, whatever the checkpoint sets


class Transformers:
    """It cancels a request after `most` tokens. `options` are those of `generate`."""

    def __init__(self, model, most=math.inf, prefill=None, **options):
        self.model, self.most, self.prefill, self.options = model, most, prefill, options

    def run(self, requests, show=lambda: None):
        prompts, temperature = [each.tokens.copy() for each in requests], requests[0].sampling.temperature
        options = self.options | ({"cache": self.prefill(prompts, self.model.dtype)} if self.prefill else {})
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

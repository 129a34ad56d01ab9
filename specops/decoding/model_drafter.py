"""Chains drafted by a smaller model."""

from collections.abc import Sequence
from typing import Any

from specops.decoding.cache import PagedCache
from specops.decoding.drafter import Draft, Drafter
from specops.decoding.request import Request, sampling_controls
from specops.decoding.runner import Runner
from specops.ops.sampling import draw_children

MAX_DEPTH = 6
LEAST_CONFIDENCE = 0.4  # a chain ends once the small model gives it less than this


class ModelDrafter(Drafter):
    def __init__(self, model: Any, target_vocabulary: int) -> None:
        self.runner = Runner(model)
        self.target_vocabulary = target_vocabulary
        self.start([])

    def start(self, requests: Sequence[Request]) -> None:
        self.cache = PagedCache(self.runner.device, (request.likely_length for request in requests))
        # For each request: how many of its tokens are cached, and the guesses cached after them.
        self.cached: dict[int, tuple[int, list[int]]] = {}

    def propose(self, requests: Sequence[Request]) -> Sequence[Draft]:
        chains: dict[int, list[int]] = {request.index: [] for request in requests}
        for finished in self.cached.keys() - chains.keys():
            self.cache.release(finished)
            del self.cached[finished]
        unread = {request.index: self._unread(request) for request in requests}
        confidence = dict.fromkeys(chains, 1.0)
        growing = list(requests)
        for depth in range(MAX_DEPTH):
            growing = [
                request
                for request in growing
                if confidence[request.index] >= LEAST_CONFIDENCE
                and depth < min(request.room - 1, self.runner.positions - len(request.tokens) + 1)
            ]
            if not growing:
                break
            guesses = self._guess(growing, {request.index: unread[request.index] for request in growing}, depth)
            for request, (token, probability) in zip(growing, guesses, strict=True):
                chain = chains[request.index]
                self.cached[request.index] = len(request.tokens), chain.copy()
                unread[request.index] = len(request.tokens) + depth, [token]
                confidence[request.index] *= probability if token >= 0 else 0
                chain += [token] * (token >= 0)
        return [Draft(chain) for chain in chains.values()]

    def _unread(self, request: Request) -> tuple[int, list[int]]:
        length, guesses = self.cached.get(request.index, (0, []))
        for guess, token in zip(guesses, request.tokens[length:-1], strict=False):
            if guess != token:
                break
            length += 1
        # Sister models often pad their vocabularies to different sizes.
        return length, [min(token, self.runner.vocabulary - 1) for token in request.tokens[length:]]

    def _guess(
        self, requests: Sequence[Request], unread: dict[int, tuple[int, list[int]]], depth: int
    ) -> list[tuple[int, float]]:
        """Each request's next token (-1 after a NaN) and its probability."""
        logits = self.runner.read(self.cache, unread)[:, : self.target_vocabulary]
        # Drawn with the very noise that the target will use, so the two agree far more often than by chance.
        controls = sampling_controls(requests, logits.device)
        depths = self.runner.tensor([depth] * len(requests))
        tokens, logprobs, _ = draw_children(logits, 1, depths=depths, **controls)
        return list(zip(tokens.flatten().tolist(), logprobs.exp().flatten().tolist(), strict=True))

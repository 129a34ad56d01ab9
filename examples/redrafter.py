"""ReDrafter: a beam search with a recurrent head, merged into a tree. Hydra's heads fit the same mould."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import specops
from specops import Request

# From the target's state, the head's own and the last tokens, each with a row a beam: its next state and its output.
Cell = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class ReDrafter(specops.Drafter):
    observed_layers = (-1,)

    def __init__(self, cell: Cell, head: Tensor, beams: int = 10, length: int = 3) -> None:
        self.cell, self.head, self.beams, self.length = cell, head, beams, length
        self.contexts: dict[int, Tensor] = {}

    def observe_hidden(self, requests: Sequence[Request], states: Sequence[Tensor]) -> None:
        self.contexts |= {request.index: rows[-1, 0] for request, rows in zip(requests, states, strict=True)}

    def propose(self, requests: Sequence[Request]) -> list[specops.Draft]:
        context = torch.stack([self.contexts[request.index] for request in requests])
        roots = torch.tensor([request.tokens[-1:] for request in requests], device=context.device)
        batch, zeros = torch.arange(len(roots), device=roots.device)[:, None], torch.zeros_like(roots)
        paths, scores, state = roots, zeros.float(), torch.zeros_like(context)
        for _ in range(self.length):
            width = scores.shape[1]
            state, hidden = self.cell(context.repeat_interleave(width, 0), state, paths[:, -1])
            tokens, logprobs, _ = specops.lm_head_topk(hidden, self.head, self.beams)
            scores, places = (scores.view(-1, 1) + logprobs).view(len(roots), -1).topk(self.beams)
            origins = (batch * width + places // self.beams).flatten()
            newest = tokens.view(len(roots), -1).gather(1, places).view(-1, 1)
            paths, state = torch.cat([paths[origins], newest], 1), state[origins]
        beams = paths[:, 1:].unflatten(0, scores.shape)
        merged = specops.tree_merge(zeros.float(), roots, zeros - 1, scores[..., None].expand_as(beams), beams)
        return specops.Draft.unpack(*specops.tree_select(*merged[:3], 1 + self.beams * self.length)[:3])

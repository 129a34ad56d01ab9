"""The logits are flat, so top-p 0.9 keeps thousands of tokens. PyTorch is told a tree's accepted rows beforehand."""

from dataclasses import dataclass
from functools import partial

import torch

import specops
from bench.case import QWEN3, TINY, Case, Rival, noise, with_compiled
from bench.rates import Work

TOP_K = 50
SAMPLINGS = "greedy", "sampled", "top-p 0.9", "top-k 50", "top-k 50, top-p 0.9"


def first_at_maximum(rows):
    return (rows == rows.amax(-1, keepdim=True)).view(torch.uint8).argmax(-1)


def invert_cdf(cdf, total):
    return torch.searchsorted(cdf, torch.rand_like(total) * total).clamp(max=cdf.shape[-1] - 1)


def top_p_by_sorting(rows):
    ordered, ids = rows.sort(descending=True)
    cdf = ordered.softmax(-1, dtype=torch.float32).cumsum(-1)
    edge = torch.searchsorted(cdf, torch.full_like(cdf[:, :1], 0.9))
    return ids.gather(1, invert_cdf(cdf, cdf.gather(1, edge)))


def top_p_by_retrying(rows):
    probabilities = rows.softmax(-1, dtype=torch.float32)
    tokens = torch.empty(len(rows), 1, dtype=torch.int64, device=rows.device)
    left = torch.arange(len(rows), device=rows.device)
    while len(left):
        cdf = probabilities.cumsum(-1)
        tokens[left] = drawn = invert_cdf(cdf, cdf[:, -1:])
        outside = (probabilities * (probabilities > probabilities.gather(1, drawn))).sum(-1) >= 0.9
        left, probabilities = left[outside], probabilities[outside]
    return tokens


def top_k_first(rows, top_p):
    ordered, ids = rows.topk(TOP_K)
    cdf = ordered.softmax(-1, dtype=torch.float32).cumsum(-1)
    edge = torch.searchsorted(cdf, torch.full_like(cdf[:, :1], top_p)).clamp(max=TOP_K - 1)
    return ids.gather(1, invert_cdf(cdf, cdf.gather(1, edge)))


def by_softmax(rows):
    cdf = rows.softmax(-1, dtype=torch.float32).cumsum(-1)
    return invert_cdf(cdf, cdf[:, -1:])


def on_the_path(name, choose, sampling, **options):
    def run(logits, rows):
        return choose(logits.index_select(0, rows)).flatten()

    def bind(case, logits, **_):
        return partial(run, logits, case.accepted_rows())

    return Rival(name, bind, applies=lambda case: case.sampling == sampling and not case.is_chain, **options)


@dataclass(frozen=True, kw_only=True)
class Verify(Case):
    """Trees that hold the target's first three tokens."""

    sampling: str = "greedy"

    op = "verify"
    is_chain = False
    rivals = (
        *with_compiled(on_the_path("argmax", lambda rows: rows.argmax(-1), "greedy")),
        on_the_path("float32 max", lambda rows: rows.float().max(-1).indices, "greedy"),
        on_the_path("amax, then find", first_at_maximum, "greedy"),
        *with_compiled(on_the_path("softmax, cumsum", by_softmax, "sampled")),
        *with_compiled(on_the_path("sorting", top_p_by_sorting, "top-p 0.9")),
        *with_compiled(on_the_path("topk", partial(top_k_first, top_p=1.0), "top-k 50")),
        *with_compiled(on_the_path("topk, cumsum", partial(top_k_first, top_p=0.9), "top-k 50, top-p 0.9")),
        # Our kernel's trick, in PyTorch. It waits for the device at every try.
        on_the_path("retrying", top_p_by_retrying, "top-p 0.9", capturable=False),
    )

    @property
    def allowance(self):
        return 1.5 if self.sampling == "greedy" else 4

    def shape(self):
        return f"{super().shape()}, {self.sampling}"

    def work(self):
        return Work(read=self.requests * len(self.accepted()) * self.model.vocabulary * 2)

    def stored_bytes(self):
        return self.rows * self.model.vocabulary * 2

    def controls(self):
        ids, ones = torch.arange(self.requests), torch.ones(self.requests)
        controls = dict(temperature=ones, seeds=ids, positions=ids + 100)
        if "top-k" in self.sampling:
            controls["top_k"] = torch.full_like(ids, TOP_K)
        if "top-p" in self.sampling:
            controls["top_p"] = 0.9 * ones
        return {} if self.sampling == "greedy" else controls

    def inputs(self):
        logits, tokens = noise(self.rows, self.model.vocabulary, scale=3), torch.full((self.rows,), -1)
        inputs = dict(logits=logits, tokens=tokens, parents=self.parents(), cu_nodes=self.cu_nodes(), max_len=8)
        tokens.copy_(logits[:, :64].argmin(1))
        for depth, node in enumerate(self.accepted()[1:]):
            tokens[node :: self.nodes] = specops.verify(**inputs, **self.controls())[0][:, depth]
        return inputs | self.controls()

    def outcome(self, job, result):
        """The emitted tokens, request by request."""
        return result[0][:, : len(self.accepted())].flatten()

    def check(self, theirs, ours, inputs):
        """A rival has a random stream of its own, so its tokens need only be as likely as ours."""
        assert theirs.shape == ours.shape and (ours >= 0).all()
        rows = inputs["logits"][self.accepted_rows()]
        if self.sampling == "greedy":
            assert torch.equal(*(rows.gather(1, tokens[:, None].long()) for tokens in (theirs, ours)))
        gaps = (rows.gather(1, theirs[:, None].long()) - rows.gather(1, ours[:, None])).float()
        assert gaps.mean().abs() < 12 / len(rows) ** 0.5  # four standard errors


def ratio_test(logits, draft_probs, drawn):
    chains, drafts = drawn.shape
    p = logits.softmax(-1, dtype=torch.float32)
    p_drawn, q_drawn = (rows[:, :drafts].gather(2, drawn[..., None])[..., 0] for rows in (p, draft_probs))
    accepted = (torch.rand_like(p_drawn) * q_drawn < p_drawn).cumprod(1).sum(1)
    last = torch.arange(chains, device=p.device), accepted
    cdf = (p[last] - draft_probs[last] * (accepted < drafts)[:, None]).clamp_(min=0).cumsum(-1)
    return invert_cdf(cdf, cdf[:, -1:]), accepted + 1


def bind_ratio_test(case, logits, draft_probs, tokens, **_):
    by_request = [tensor.unflatten(0, (case.requests, -1)) for tensor in (logits, draft_probs, tokens)]
    return partial(ratio_test, *by_request[:2], by_request[2][:, 1:])


@dataclass(frozen=True, kw_only=True)
class DrawnChains(Verify):
    """The drafter's logits are the target's plus noise, so that about 3 drafts in 4 are accepted."""

    nodes: int = 5
    sampling: str = "drawn chains"

    is_chain = True
    rivals = with_compiled(Rival("ratio test", bind_ratio_test, lambda case, job, result: result[1]))

    def work(self):
        """Three rows of logits on average, and the draft's row where one is rejected."""
        return Work(read=self.requests * 3.7 * self.model.vocabulary * 2)

    def inputs(self):
        logits = noise(self.rows, self.model.vocabulary, scale=3)
        draft_probs = (logits + noise(*logits.shape, scale=0.6)).softmax(-1)
        tokens = by_softmax(draft_probs.float().log()).flatten().roll(1)
        parents = torch.arange(-1, self.nodes - 1).repeat(self.requests)
        trees = dict(logits=logits, tokens=tokens, parents=parents, cu_nodes=self.cu_nodes(), max_len=self.nodes)
        return trees | self.controls() | dict(drawn="with_replacement", draft_probs=draft_probs)

    def outcome(self, job, result):
        """How many tokens each request emits."""
        return result[2]

    def check(self, theirs, ours, inputs):
        assert (theirs - ours).float().mean().abs() < 8 / self.requests**0.5  # four standard errors


CASES = [
    Verify(model=TINY, requests=1, nodes=4),
    Verify(requests=1, nodes=1),
    Verify(requests=1),
    *(Verify(nodes=64, sampling=sampling, main=True) for sampling in SAMPLINGS),
    Verify(requests=1, nodes=256, sampling="sampled"),
    Verify(requests=256, nodes=8, sampling="sampled"),
    Verify(model=QWEN3, requests=80, nodes=16),
    DrawnChains(requests=32, main=True),
]

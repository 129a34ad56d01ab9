"""Token Recycling in one fixed tree, with drafting, the model, `verify` and compaction in one CUDA graph.

Nothing in a step waits for the device or depends on a value, so the host only sends the roots and reads the tokens.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from specops import _host
from specops.drafters.shapes import PlannedShape
from specops.ops.sampling import draw_children
from specops.runtime.plan import Plan
from specops.runtime.request import Request
from specops.runtime.runner import Runner
from specops.runtime.sampler import Sampler
from specops.runtime.session import Session
from specops.runtime.step import PlannedStep, StepResult, Trees

# A rough prior for how often each of a token's remembered successors is the next one. It only shapes the tree.
ACCEPTANCE = (0.4, 0.1, 0.05, 0.03, 0.02, 0.015, 0.01, 0.01)
ROWS = {"cpu": 6, "cuda": 256}  # in a step: about where arithmetic starts to cost more than reading the weights
MOST_NODES, MOST_DEPTH = 32, 6
CAPTURED_TOKENS = 512  # a graph holds its page table, so it is captured anew after this many
MOST_SUCCESSOR_ROWS, LEAST_SUCCESSOR_ROWS = 2**20, 2**10  # of all groups' tables together, and of one


def capture(step: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """A function that replays the step. A CPU has no graphs, and runs it again."""
    if device.type != "cuda":
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        results = step()

    def replay() -> Any:
        graph.replay()
        return results

    return replay


class Recycler:
    def __init__(self, runner: Runner) -> None:
        if runner.switching or any("expert" in name for name, _ in runner.inner.named_parameters()):
            cause = f"a {runner.switching[0].rope_type} rotary embedding" if runner.switching else "experts"
            raise ValueError(f'drafter="recycle" cannot run a model with {cause}, as that waits for the host')
        self.shared: Tensor | None = None

    def stepper(self, session: Session, requests: list[Request]) -> Callable[[list[Request], Sampler], StepResult]:
        """A function that takes the steps of one batch."""
        groups = {group: place for place, group in enumerate(dict.fromkeys(each.group for each in requests))}
        rows = min(session.architecture.vocabulary, max(MOST_SUCCESSOR_ROWS // len(groups), LEAST_SUCCESSOR_ROWS))
        successors = self.shared if None in groups else None
        if successors is None or successors.device != session.device:
            # Each token's likeliest successors. A table's last row takes what finished requests produce.
            successors = session.tensor([0]).repeat(len(groups), rows + 1, len(ACCEPTANCE))
            self.shared = successors if None in groups else self.shared
        batch: Batch | None = None

        def step(requests: list[Request], sampler: Sampler) -> StepResult:
            nonlocal batch
            if batch is None or not batch.has_room():
                batch = Batch(session, requests, sampler, successors, [groups[each.group] for each in requests])
            return batch.advance()

        return step


class Batch:
    """The tensors that a graph reads. A request that has finished stays, as padding."""

    def __init__(
        self, session: Session, requests: list[Request], sampler: Sampler, successors: Tensor, tables: list[int]
    ) -> None:
        self.requests, self.successors, self.tables = requests, successors, session.tensor(tables)[:, None]
        nodes = max(min(ROWS[session.device.type] // len(requests), MOST_NODES), 1)
        planner = _host.TreePlanner(ACCEPTANCE, nodes, MOST_DEPTH)
        self.shape = PlannedShape(planner.parents(nodes, MOST_DEPTH), False, session.device)
        self.ends = [len(request.tokens) + min(request.room, CAPTURED_TOKENS) for request in requests]
        trees = {request.index: ([0] * nodes, self.shape.parents.tolist()) for request in requests}
        plan = Plan.of(session.cache, trees, self.ends, 2**31, session.architecture.is_recurrent)
        self.depths = plan.positions.view(-1, nodes) - plan.prefix_lens[:, None]
        arguments = sampler.arguments(requests, plan.tokens, plan.parents, plan.cu_nodes)
        # The roots, their prefixes (-1 for padding) and positions, the tokens left, and those before a stop token.
        self.sent = session.tensor([[0] * len(requests)] * 5)
        arguments |= {"positions": self.sent[2], "max_tokens": self.sent[3]}
        if "min_tokens" in arguments:
            arguments["min_tokens"] = self.sent[4]
        plan = dataclasses.replace(plan, prefix_lens=self.sent[1], append_at=self.sent[1])
        self.step = PlannedStep(
            session, plan, Trees(plan.tokens, plan.parents, plan.cu_nodes, self.shape.depth + 1), sampler, arguments, {}
        )
        self.replay: Callable[[], Any] | None = None
        self.steps = 0

    def has_room(self) -> bool:
        return all(len(each.tokens) <= end for each, end in zip(self.requests, self.ends, strict=True) if each.room)

    def advance(self) -> StepResult:
        rows = [
            (each.tokens[-1], root if each.room else -1, root, each.room, each.until_stop)
            for each in self.requests
            for root in [len(each.tokens) - 1]
        ]
        self.sent.copy_(torch.tensor(rows).T)
        self.steps += 1
        if self.steps == 2:  # Triton cannot compile during a capture. The replay must not hold this object
            self.replay = capture(functools.partial(Batch._launch, weakref.proxy(self)), self.sent.device)
        return self.step.finish(self.requests, self.replay() if self.replay else self._launch())

    def _launch(self) -> Any:
        (roots, _, positions, room, _), plan, rows = self.sent, self.step.plan, self.successors.shape[1] - 1
        tree = plan.tokens.view_as(self.depths)
        tree[:, 0] = roots
        for level in self.shape.levels:
            likeliest = self.successors[self.tables, tree[:, level.nodes] % rows, : level.k]
            tree[:, level.children] = likeliest.flatten(1)[:, level.picks]
        plan.positions.copy_(
            (positions[:, None] + self.depths).flatten().clamp(max=self.step.session.runner.positions - 1)
        )
        launched = self.step.launch()
        learnt = draw_children(launched[0], len(ACCEPTANCE))[0].clamp(min=0)
        self.successors[self.tables, (tree % rows).where(room[:, None] > 0, rows)] = learnt.view(*tree.shape, -1)
        return launched

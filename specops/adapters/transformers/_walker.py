"""Calls logits processors along the path that a step accepts, and never on a rejected branch."""

import itertools
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from specops.adapters.transformers._columns import Columns
from specops.adapters.transformers._processors import for_row
from specops.ops.verify import verify
from specops.runtime.draft import Draft
from specops.runtime.request import Request
from specops.runtime.sampler import STOPPED
from specops.runtime.session import Session
from specops.runtime.transfer import receive, send

PADS_AT_ONCE = 32
SAMPLED_DRAFTS = ("drawn", "rule", "draft_")  # how `verify`'s arguments for them begin

Verified = tuple[Tensor, Tensor, Tensor, Tensor]


class Walker:
    """Stands in for `verify`. It processes each tree's current node, lets `verify` choose, and moves to that child.

    Args:
        sources: the row of transformers' batch that each of ours came from.
        in_lockstep: the processors get the whole batch, once a column, so a walk ends where any row's draft does.
        is_tempered: the processors apply the requests' temperature.
    """

    def __init__(
        self, model: Any, columns: Columns, called: list[Any], sources: list[int], in_lockstep: bool, is_tempered: bool
    ) -> None:
        from transformers import LogitsProcessorList

        self.columns, self.in_lockstep, self.is_tempered = columns, in_lockstep, is_tempered
        self.processors = [
            LogitsProcessorList(called if in_lockstep else (for_row(each, row) for each in called)) for row in sources
        ]
        self.keeps = columns.scores is not None or columns.logits is not None
        self.kept: list[deque[tuple[Tensor, Tensor]]] = [deque() for _ in sources]  # logits and scores, as tokens wait
        self.session = Session(model, strict=False)  # for the rows that are over
        self.padded: list[deque[Tensor]] = [deque() for _ in sources]  # the next logits of the rows that are over
        self.is_inference = torch.is_inference_mode_enabled()

    def __call__(self, *arguments: Any, **options: Any) -> Verified:
        # In the loop's inference mode, the output would be tensors that a caller can neither write to nor train on.
        with torch.inference_mode(self.is_inference), torch.no_grad():
            return self._walk(*arguments, **options)

    def _walk(self, requests: Sequence[Request], logits: Tensor, *trees: Any, **arguments: Any) -> Verified:
        """`trees` are `verify`'s tokens, parents, cu_nodes and max_len."""
        tokens, parents, bounds, has_nan = receive(*trees[:3], logits.amax(1).isnan())
        if any(has_nan[root] for root in bounds[:-1]):  # the step will repeat its pass, or raise
            return verify(logits, *trees, **arguments)
        children = {
            (root + parents[node], tokens[node]): node
            for root, end in itertools.pairwise(bounds)
            for node in reversed(range(root + 1, end))
            if parents[node] >= 0
        }
        # Sampled drafts count as fixed ones: their rules would need the scores of rejected branches.
        arguments = {name: value for name, value in arguments.items() if not name.startswith(SAMPLED_DRAFTS)}
        if self.is_tempered and "temperature" in arguments:
            arguments["temperature"] = torch.ones_like(arguments["temperature"])
        room, scores = arguments.pop("max_tokens"), torch.empty_like(logits, dtype=torch.float32)
        nodes, depths = dict(enumerate(bounds[:-1])), [0] * len(requests)
        for depth in range(trees[3]):
            processed = self._process({requests[at].index: logits[node] for at, node in nodes.items()})
            for at, node in nodes.items():
                scores[node], depths[at] = processed[requests[at].index], depth + 1
            # It chooses the earlier tokens again, so that its penalties and grammar see them.
            runs, path, lengths, status = verify(scores, *trees, **arguments, max_tokens=send(depths, logits.device))
            chosen, outcomes = receive(runs[:, depth], status)
            for at in nodes:
                if chosen[at] < 0 and (self.in_lockstep or not depth):  # otherwise it may be past the row's end
                    raise FloatingPointError(f"the scores of {requests[at].name} hold a NaN, or allow no token")
                self.columns.put(requests[at].index, [chosen[at]] if chosen[at] >= 0 else [])
            self._append_columns()
            live = [at for at in nodes if not self.columns.is_over(requests[at].index)]
            below = {at: children.get((nodes[at], chosen[at])) for at in live if outcomes[at] != STOPPED}
            nodes = {
                at: node for at, node in below.items() if node and not has_nan[node] and depth + 1 < requests[at].room
            }
            if not nodes or (self.in_lockstep and len(nodes) < len(live)):
                break
        return runs, path, lengths, status.where((status == STOPPED) | (lengths == room), 0)

    def _process(self, logits: dict[int, Tensor]) -> dict[int, Tensor]:
        """The scores of those rows, after their tokens so far."""
        columns, scores = self.columns, {}
        for rows in [[*range(len(self.kept))]] if self.in_lockstep else [[row] for row in logits]:
            ahead = columns.sequences.new_tensor([[*columns.waiting[row]] for row in rows])
            texts = torch.cat([columns.sequences[rows], ahead], 1)
            given = torch.stack([logits[row] if row in logits else self._after_the_end(row) for row in rows])
            given = given.to(texts.device, torch.float32)
            for row, raw, processed in zip(rows, given, self.processors[rows[0]](texts, given), strict=True):
                scores[row] = processed
                if self.keeps:
                    self.kept[row].append((raw, processed))
        return scores

    def _append_columns(self) -> None:
        columns = self.columns
        while columns.is_ready:
            if self.keeps:
                for row in () if self.in_lockstep else filter(columns.is_over, range(len(self.kept))):
                    self.kept[row].clear()
                    self._process({row: self._after_the_end(row)})
                logits, scores = zip(*(kept.popleft() for kept in self.kept), strict=True)
                columns.logits = None if columns.logits is None else (*columns.logits, torch.stack(logits))
                columns.scores = None if columns.scores is None else (*columns.scores, torch.stack(scores))
            columns.append()

    def _after_the_end(self, row: int) -> Tensor:
        """transformers goes on feeding padding to a row that is over. Only a caller who asks for scores pays for it."""
        columns, request = self.columns, self.columns.requests[row]
        if not self.keeps:
            return torch.zeros(request.vocabulary, device=self.session.device)
        if not self.padded[row]:
            text = request.tokens[: request.prompt_length] + columns.sequences[row, columns.width :].tolist()
            with torch.inference_mode():
                first = self.session.sync({row: text}, images={row: request.images}).logits
                later = self.session.forward({row: Draft([columns.pad] * (PADS_AT_ONCE - 1))}).logits
            self.padded[row] += torch.cat([first, later])[:, : request.vocabulary]
        return self.padded[row].popleft()

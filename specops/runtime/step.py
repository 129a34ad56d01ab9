"""The speculative step: forward, verify, commit. Every loop in specops runs this one."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specops._checks import token_ids, whole_number
from specops.ops.verify import verify
from specops.runtime.architecture import reread_past
from specops.runtime.draft import MAX_NODES, Draft, check_drafts, draft_distributions
from specops.runtime.plan import Plan
from specops.runtime.request import Request
from specops.runtime.sampler import Sampler
from specops.runtime.session import Session, shared_length

MOST_UNREAD = 64  # tokens before a root that may ride in its pass


class StepResult(NamedTuple):
    """Each list has an entry for each request."""

    emitted: list[list[int]]  # the accepted draft tokens, and the bonus token
    paths: list[list[int]]  # the nodes whose logits gave them: 0 is the root, and `i + 1` the draft's token `i`
    logits: Tensor  # [nodes, V]
    hidden: list[Tensor]  # if asked for, `[tokens, layers, H]` for the tokens that joined the cache


class Trees(NamedTuple):
    """`verify`'s arguments after the logits."""

    tokens: Tensor
    parents: Tensor
    cu_nodes: Tensor
    max_len: int


def prefill(session: Session, requests: Sequence[Request], sampler: Sampler, **options: Any) -> StepResult:
    """Reads the requests' texts from their starts, and gives each its next token. `options` are `Session.sync`'s."""
    for request in requests:
        session.rollback(request.index, 0)
    texts, images = ({each.index: getattr(each, name) for each in requests} for name in ("tokens", "images"))
    logits, hidden, _ = session.sync(texts, images=images, **options)
    roots = _pack(session, [(request.tokens[-1:], [-1]) for request in requests], 1)
    tokens, _, _, status = verify(logits[:, : sampler.vocabulary], *roots, **sampler.arguments(requests, *roots[:3]))
    states = [] if hidden is None else [*hidden.split([*map(len, texts.values())])]
    sampler.extend(requests, emitted := _unpadded(tokens), status.tolist())
    return StepResult(emitted, [[0]] * len(requests), logits, states)


def speculative_step(
    session: Session, requests: Sequence[Request], drafts: Sequence[Draft], sampler: Sampler, **options: Any
) -> StepResult:
    """Scores a draft after each request's last token, extends the request by what is accepted, and commits that.

    The session holds each request under its index, and reads what it lacks. `options` are `Session.forward`'s.
    """
    check_drafts(drafts, len(requests))
    if not requests or not all(request.room for request in requests):
        raise ValueError("a step needs one or more requests, and none that has ended (with a room of 0)")
    own, whole, max_len, switch = [], {}, 1, reread_past(session.runner.inner.config)
    for request, draft in zip(requests, drafts, strict=True):
        tokens = token_ids("Draft.tokens", draft.tokens, session.architecture.vocabulary)
        max_len = max(max_len, 1 + whole_number("the length of Draft.tokens", len(tokens), 0, MAX_NODES - 1))
        own.append(([request.tokens[-1], *tokens], [-1, *(parent + 1 for parent in draft.checked_parents())]))
        unread = _catch_up(session, request, switch)
        parents = [*range(-1, len(unread) - 1), *(parent + len(unread) for parent in own[-1][1])]
        whole[request.index] = Draft(unread + own[-1][0], parents)
    if switch:  # no token may come from a row that is yet to be read anew
        max_len = min([max_len, *(switch + 1 - len(each.tokens) for each in requests if len(each.tokens) <= switch)])
    plan = session.plan(whole)
    is_behind = plan.bounds[-1] > sum(len(tokens) for tokens, _ in own)
    trees = _pack(session, own, max_len) if is_behind else Trees(plan.tokens, plan.parents, plan.cu_nodes, max_len)
    arguments = sampler.arguments(requests, *trees[:3]) | draft_distributions(drafts, session.device)
    step = PlannedStep(session, plan, trees, sampler, arguments, options)
    return step.finish(requests, step.launch())


class PlannedStep(NamedTuple):
    """A step in two halves. The first never waits for the host, so a CUDA graph can replay it."""

    session: Session
    plan: Plan
    trees: Trees  # the plan's, less any tokens that it reads before their roots
    sampler: Sampler
    arguments: dict[str, Any]  # of `verify`
    options: dict[str, Any]  # of `forward`

    def launch(self, isolate: bool = False) -> tuple[Any, ...]:
        plan, trees, rows = self.plan, self.trees, None
        if len(trees.tokens) < len(plan.tokens):
            unread = plan.cu_nodes.diff() - trees.cu_nodes.diff()
            shifts = unread.cumsum(0).repeat_interleave(trees.cu_nodes.diff(), output_size=len(trees.tokens))
            rows = torch.arange(len(shifts), device=shifts.device) + shifts
        scored = self.session.forward(plan, rows=rows, isolate=isolate, **self.options)
        tokens, path, lengths, status = verify(scored.logits[:, : self.sampler.vocabulary], *trees, **self.arguments)
        kept = path
        if rows is not None:
            places = torch.arange(MOST_UNREAD + path.shape[1], device=path.device)
            later = path.gather(1, (places - unread[:, None]).clamp(0, path.shape[1] - 1)) + unread[:, None]
            kept, lengths = later.where(places >= unread[:, None], places), lengths + unread
        # A NaN in a rejected branch may have spoilt its tree. Then `finish` goes again, so no state may move on.
        plan.keep(kept, lengths * (status.min() >= 0) if plan.scans and not isolate else lengths)
        return scored.logits, scored.hidden, tokens, path, status

    def finish(self, requests: Sequence[Request], launched: tuple[Any, ...]) -> StepResult:
        """Requests with no room are padding, and are left out of the result."""
        if min(status := launched[-1].tolist()) < 0:
            status = (launched := self.launch(isolate=True))[-1].tolist()
        logits, hidden, tokens, path, _ = launched
        rows = zip(requests, _unpadded(tokens), _unpadded(path), status, self.plan.bounds, strict=False)
        live, emitted, paths, status, firsts = map(list, zip(*(row for row in rows if row[0].room), strict=True))
        kept, states = {}, []
        for request, run, nodes, first in zip(live, emitted, paths, firsts, strict=True):
            unread = request.tokens[len(self.session.tokens[request.index]) :]
            kept[request.index] = (unread + run)[:-1]
            if hidden is not None:
                states.append(hidden[first:][[*range(len(unread) - 1), *(len(unread) - 1 + at for at in nodes)]])
        self.session.record(kept)
        self.sampler.extend(live, emitted, status)
        return StepResult(emitted, paths, logits, states)


def _catch_up(session: Session, request: Request, switch: int) -> list[int]:
    """Leaves the session just short of the request's root, and gives the few tokens in between."""
    text, index, images = request.tokens, request.index, {request.index: request.images}
    if len(text) == request.prompt_length and request.images and len(text) - 1 in request.images.places:
        raise ValueError(f"prompts[{index}] ends in an image, so its first token must come from prefill")
    if session.strict or index in session.moved:  # otherwise it holds what the last step left
        session.rollback(index, shared_length(session.tokens.get(index, []), text))
    needs_whole_prompt = request.images or session.runner.switching  # the rotary embedding depends on its length
    if needs_whole_prompt and len(session.tokens.get(index, ())) < request.prompt_length - 1:
        session.sync({index: text[: request.prompt_length]}, images=images)
    if request.prompt_length < len(text) == switch + 1:
        session.sync({index: text}, images=images)
    session.rollback(index, len(text) - 1)
    if len(text) - 1 - len(session.tokens[index]) > MOST_UNREAD:
        session.sync({index: text[:-1]}, images=images)
    session.moved.discard(index)
    return text[len(session.tokens[index]) : -1]


def _pack(session: Session, trees: list[tuple[list[int], list[int]]], max_len: int) -> Trees:
    tokens, parents = (session.tensor([*itertools.chain(*column)]) for column in zip(*trees, strict=True))
    return Trees(tokens, parents, session.tensor([0, *itertools.accumulate(len(each) for each, _ in trees)]), max_len)


def _unpadded(rows: Tensor) -> list[list[int]]:
    return [[value for value in row if value >= 0] for row in rows.tolist()]

"""The speculative step: forward, verify, commit. Every loop in specops runs this one."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specops._checks import token_ids, whole_number
from specops.ops.verify import verify
from specops.runtime.draft import MAX_NODES, Draft, Tree, check_drafts, draft_distributions, packed
from specops.runtime.request import Request
from specops.runtime.sampler import Sampler
from specops.runtime.session import Session, shared_length
from specops.runtime.transfer import receive

MOST_UNREAD = 64  # tokens before a root that may ride in its pass


class StepResult(NamedTuple):
    """Each list has an entry for each request."""

    emitted: list[list[int]]  # the accepted draft tokens, and the bonus token
    paths: list[list[int]]  # the nodes whose logits gave them: 0 is the root, and `i + 1` the draft's token `i`
    logits: Tensor  # [nodes, V]
    hidden: list[Tensor]  # if asked for, `[tokens, layers, H]` for the tokens that joined the cache


def prefill(session: Session, requests: Sequence[Request], sampler: Sampler, **options: Any) -> StepResult:
    """Reads the requests' texts from their starts, and gives each its next token. `options` are `Session.sync`'s."""
    for request in requests:
        session.rollback(request.index, 0)
    texts, images = ({each.index: getattr(each, name) for each in requests} for name in ("tokens", "images"))
    logits, hidden, _ = session.sync(texts, images=images, **options)
    roots = [(request.tokens[-1:], [-1]) for request in requests]
    batch, arguments = _sent(session, roots), sampler.arguments(requests, roots)
    tokens, _, _, status = verify(logits[:, : sampler.vocabulary], *batch, 1, **arguments)
    states = [] if hidden is None else [*hidden.split([*map(len, texts.values())])]
    runs, outcomes = receive(tokens, status)
    sampler.extend(requests, emitted := _unpadded(runs), outcomes)
    return StepResult(emitted, [[0]] * len(requests), logits, states)


def speculative_step(
    session: Session,
    requests: Sequence[Request],
    drafts: Sequence[Draft],
    sampler: Sampler,
    *,
    prefetch: Callable[[Tensor], None] | None = None,
    **options: Any,
) -> StepResult:
    """Scores a draft after each request's last token, extends the request by what is accepted, and commits that.

    The session holds each request under its index, and reads what it lacks. The step waits for the device once, and
    shows `prefetch` the logits just before. `options` are `Session.forward`'s.
    """
    check_drafts(drafts, len(requests))
    if not requests or not all(request.room for request in requests):
        raise ValueError("a step needs one or more requests, and none that has ended (with a room of 0)")
    trees = [_rooted(session, request, draft) for request, draft in zip(requests, drafts, strict=True)]
    max_len = max(len(tokens) for tokens, _ in trees)
    if switch := session.runner.reread_past:  # no token may come from a row that is yet to be read anew
        max_len = min([max_len, *(switch + 1 - len(each.tokens) for each in requests if len(each.tokens) <= switch)])
    indices, unread = [each.index for each in requests], [_catch_up(session, each, switch) for each in requests]
    plan = session.plan_checked(dict(zip(indices, map(_after, unread, trees), strict=True)))
    batch, rows, ahead = (plan.tokens, plan.parents, plan.cu_nodes), None, None
    if any(unread):  # `verify` sees the trees alone
        batch, ahead = _sent(session, trees), session.tensor([*map(len, unread)])
        rows = [
            row
            for (first, end), text in zip(itertools.pairwise(plan.bounds), unread, strict=True)
            for row in range(first + len(text), end)
        ]

    arguments = None
    for isolate in (False, True):
        logits, hidden, _ = session.forward(plan, rows=rows, isolate=isolate, replay=True, **options)
        # From here to `receive`, the host works while a GPU is busy with the pass.
        arguments = arguments or sampler.arguments(requests, trees) | draft_distributions(drafts, session.device)
        tokens, path, lengths, status = verify(logits[:, : sampler.vocabulary], *batch, max_len, **arguments)
        kept, lengths = (path, lengths) if ahead is None else (_shifted(path, ahead), lengths + ahead)
        # A NaN in a rejected branch may have spoilt its tree. Then the pass is repeated, so no state may move on.
        plan.keep(kept, lengths * (status.min() >= 0) if plan.scans and not isolate else lengths)
        if prefetch:
            prefetch(logits)
        runs, paths, outcomes = receive(tokens, path, status)
        if min(outcomes) >= 0:
            break

    emitted, paths, states = _unpadded(runs), _unpadded(paths), []
    texts = zip(indices, unread, trees, emitted, strict=True)
    session.record({index: [*text, tree[0][0], *run][:-1] for index, text, tree, run in texts})
    if hidden is not None:
        joined = [
            [*range(first, first + len(text)), *(first + len(text) + node for node in nodes)]
            for first, text, nodes in zip(plan.bounds, unread, paths, strict=False)
        ]
        states = [*hidden.index_select(0, session.tensor([*itertools.chain(*joined)])).split([*map(len, joined)])]
    sampler.extend(requests, emitted, outcomes)
    return StepResult(emitted, paths, logits, states)


def _rooted(session: Session, request: Request, draft: Draft) -> Tree:
    """The draft, checked, under the request's last token."""
    vocabulary, last = session.architecture.vocabulary, len(request.tokens) - 1
    root = token_ids("Request.tokens", request.tokens[last:], vocabulary, last)
    tokens = token_ids("Draft.tokens", draft.tokens, vocabulary)
    whole_number("the length of Draft.tokens", len(tokens), 0, MAX_NODES - 1)
    return root + tokens, [-1, *[parent + 1 for parent in draft.checked_parents()]]


def _after(unread: list[int], tree: Tree) -> Tree:
    """The tree, under a chain of those tokens."""
    if not unread:
        return tree
    whole_number("the length of Draft.tokens", len(tree[0]) - 1, 0, MAX_NODES - 1 - len(unread))
    return unread + tree[0], [*range(-1, len(unread) - 1), *(parent + len(unread) for parent in tree[1])]


def _shifted(path: Tensor, ahead: Tensor) -> Tensor:
    """The same paths through trees that have chains of those lengths before their roots."""
    places, ahead = torch.arange(MOST_UNREAD + path.shape[1], device=path.device), ahead[:, None]
    later = path.gather(1, (places - ahead).clamp(0, path.shape[1] - 1)) + ahead
    return later.where(places >= ahead, places)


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
    read = len(session.tokens[index])
    return token_ids("Request.tokens", text[read:-1], session.architecture.vocabulary, read) if text[read:-1] else []


def _sent(session: Session, trees: list[Tree]) -> tuple[Tensor, Tensor, Tensor]:
    tokens, parents, cu_nodes = map(session.tensor, packed(trees))
    return tokens, parents, cu_nodes


def _unpadded(rows: list[list[int]]) -> list[list[int]]:
    return [[value for value in row if value >= 0] for row in rows]

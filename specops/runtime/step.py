"""The speculative step: forward, verify, commit. Every loop in specops runs this one."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from specops.ops.verify import verify
from specops.runtime.draft import DeviceDrafts, Draft, Tree, check_drafts, draft_distributions
from specops.runtime.placing import place, rooted, sent, shifted
from specops.runtime.prompts import read_prompts
from specops.runtime.request import Request
from specops.runtime.sampler import Sampler
from specops.runtime.session import Session
from specops.runtime.transfer import receive

# Stands in for `verify`. It gets the requests, and then that op's arguments, and gives its results.
Verifier = Callable[..., tuple[Tensor, Tensor, Tensor, Tensor]]


class StepResult(NamedTuple):
    """Each list has an entry for each request."""

    emitted: list[list[int]]  # the accepted draft tokens, and the bonus token
    paths: list[list[int]]  # the nodes whose logits gave them: 0 is the root, and `i + 1` the draft's token `i`
    logits: Tensor  # [nodes, V]
    hidden: list[Tensor]  # if asked for, `[tokens, layers, H]` for the tokens that joined the cache
    trees: list[Tree]  # the tokens and parents that were scored, with the roots


def prefill(
    session: Session, requests: Sequence[Request], sampler: Sampler, verifier: Verifier | None = None, **options: Any
) -> StepResult:
    """Reads the requests' texts, and gives each its next token. `options` are `Session.sync`'s."""
    logits, states = read_prompts(session, requests, options)
    roots = [(request.tokens[-1:], [-1]) for request in requests]
    batch, usable = sent(session, roots), logits[:, : sampler.vocabulary]
    arguments = sampler.arguments(requests, batch[2], len(logits), roots)
    tokens, _, _, status = verified = _verify(verifier, requests)(usable, *batch, 1, **arguments)
    runs, outcomes, *logprobs = receive(tokens, status, *sampler.logprobs(requests, usable, batch[2], verified))
    sampler.extend(requests, emitted := _unpadded(runs), outcomes, logprobs)
    return StepResult(emitted, [[0]] * len(requests), logits, states, roots)


def speculative_step(
    session: Session,
    requests: Sequence[Request],
    drafts: Sequence[Draft],
    sampler: Sampler,
    verifier: Verifier | None = None,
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
    plan, batch, rows, unread, trees = place(session, requests, drafts)
    max_len = max(len(tokens) for tokens, _ in trees) if trees else plan.bounds[1]
    if switch := session.runner.reread_past:  # no token may come from a row that is yet to be read anew
        max_len = min([max_len, *(switch + 1 - len(each.tokens) for each in requests if len(each.tokens) <= switch)])
    ahead = session.tensor([*map(len, unread)]) if any(unread) else None

    arguments = None
    for isolate in (False, True):
        logits, hidden, _ = session.forward(plan, rows=rows, isolate=isolate, replay=True, **options)
        # From here to `receive`, the host works while a GPU is busy with the pass.
        if arguments is None:
            arguments = sampler.arguments(requests, batch[2], len(logits), trees)
            arguments |= draft_distributions(drafts, session.device)
        usable = logits[:, : sampler.vocabulary]
        tokens, path, lengths, status = verified = _verify(verifier, requests)(usable, *batch, max_len, **arguments)
        asked = sampler.logprobs(requests, usable, batch[2], verified)
        kept, lengths = (path, lengths) if ahead is None else (shifted(path, ahead), lengths + ahead)
        # A NaN in a rejected branch may have spoilt its tree. Then the pass is repeated, so no state may move on.
        plan.keep(kept, lengths * (status.min() >= 0) if plan.scans and not isolate else lengths)
        if prefetch:
            prefetch(logits)
        runs, paths, outcomes, *more = receive(tokens, path, status, *asked, *(() if trees else batch))
        if min(outcomes) >= 0:
            break

    if not trees:
        assert isinstance(drafts, DeviceDrafts)
        trees = [rooted(session, *pair) for pair in zip(requests, drafts.arrive(*more[-3:]), strict=True)]
        logits = logits[: more[-1][-1]]
    emitted, paths, states = _unpadded(runs), _unpadded(paths), []
    texts = zip(requests, unread, emitted, strict=True)
    session.record({request.index: [*text, request.tokens[-1], *run][:-1] for request, text, run in texts})
    sampler.extend(requests, emitted, outcomes, more[: len(asked)])
    paths = [nodes[: len(run)] for nodes, run in zip(paths, emitted, strict=True)]
    if hidden is not None:
        joined = [
            [*range(first, first + len(text)), *(first + len(text) + node for node in nodes)]
            for first, text, nodes in zip(plan.bounds, unread, paths, strict=False)
        ]
        states = [*hidden.index_select(0, session.tensor([*itertools.chain(*joined)])).split([*map(len, joined)])]
    return StepResult(emitted, paths, logits, states, trees)


def _verify(verifier: Verifier | None, requests: Sequence[Request]) -> Verifier:
    return functools.partial(verifier, requests) if verifier else verify


def _unpadded(rows: list[list[int]]) -> list[list[int]]:
    return [[value for value in row if value >= 0] for row in rows]

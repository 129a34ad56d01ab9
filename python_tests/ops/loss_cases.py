"""What distill_loss's tests share: its float64 definition, its back ends, and the calls compiled ahead of time."""

import contextlib
import functools
import math
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

import specops
from specops.ops import _loss_tiles

KINDS = ["forward_kl", "reverse_kl", "tv", "top_k"]
INNER_OPS = ["_loss_summaries", "_loss_slopes"]
LEARNED = ("hidden", "weight", "bias")

COMPILED = {
    f"loss, {kind}{name}": dict(kind=kind, **options)
    for kind in KINDS
    for name, options in {"": {}, ", unaligned": dict(columns=1001, dtype=torch.bfloat16, upstream=True)}.items()
}


def launches(arch, kind, rows=128, columns=128_256, dtype=torch.float32, upstream=False, k=10):
    from specops._triton.launching import Chip
    from specops._triton.loss import plan_slopes, plan_summaries

    given = Chip(arch, 132), torch.empty(rows, columns), torch.empty(rows, columns, dtype=dtype), kind, k, 1.0
    summary, first = plan_summaries(*given)
    return first + plan_slopes(*given, summary, 0, torch.empty(rows) if upstream else None)[1]


def definition(
    hidden, weight, target, target_weight=None, *, kind="forward_kl", k=10, rows=None, bias=None, target_bias=None,
    temperature=1.0,
):  # fmt: skip
    """A token at a time, for float64 arguments. It drops impossible tokens, where the reference masks them."""
    ours = torch.nn.functional.linear(hidden, weight, bias)
    theirs = target if target_weight is None else torch.nn.functional.linear(target, target_weight, target_bias)
    losses = []
    for pair in zip(ours, theirs, strict=True):
        log_q, log_p = ((row if rows is None else row[rows]).div(temperature).log_softmax(0) for row in pair)
        if kind == "tv":
            losses.append((log_p.exp() - log_q.exp()).abs().sum() / 2)
            continue
        a, b = (log_q, log_p) if kind == "reverse_kl" else (log_p, log_q)
        kept = (a > -math.inf).nonzero()[:, 0].tolist()
        if kind == "top_k":
            kept = sorted(kept, key=(-a).tolist().__getitem__)[:k]
        losses.append(a[kept].exp() @ (-b[kept] if kind == "top_k" else a[kept] - b[kept]))
    return torch.stack(losses)


def example(device="cpu", **changes):
    tensors = dict(
        hidden=torch.randn(3, 8), weight=torch.randn(40, 8).bfloat16(), target=torch.randn(3, 6),
        target_weight=torch.randn(40, 6), rows=torch.arange(3, 33), bias=torch.randn(40), target_bias=torch.randn(40),
    )  # fmt: skip
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tensors | dict(k=3, temperature=2.0) | changes)


def with_gradients(function, arguments, upstream, learned=LEARNED):
    """The loss, and the gradients of its sum under `upstream`, by name."""
    leaves = {name: arguments[name].detach().requires_grad_() for name in learned if arguments.get(name) is not None}
    loss = function(**arguments | leaves)
    gradients = torch.autograd.grad(loss, [*leaves.values()], upstream.to(loss)) if leaves else ()
    return dict(zip(leaves, gradients, strict=True), loss=loss.detach())


def expected(arguments, upstream, learned=LEARNED):
    def widened(value):
        return value.double() if torch.is_tensor(value) and value.is_floating_point() else value

    return with_gradients(definition, {name: widened(value) for name, value in arguments.items()}, upstream, learned)


def on_backend(backend, arguments, upstream, learned=LEARNED):
    if backend.name == "cuda":
        return backend._bound("distill_loss", with_gradients)(specops.distill_loss, arguments, upstream, learned)
    with kernels_of(backend):
        return with_gradients(backend.distill_loss, arguments, upstream, learned)


def kernels_of(backend):
    """Puts the interpreter under the op's own tiling."""
    if backend.name != "triton":
        return contextlib.nullcontext()
    inner = {op: SimpleNamespace(default=functools.partial(backend._interpret, op, True)) for op in INNER_OPS}
    return mock.patch.object(_loss_tiles, "ops", SimpleNamespace(**inner))


def small_tiles(tokens=2, weights=300):
    """So that small cases cross the edges of tiles."""
    return mock.patch.multiple(_loss_tiles, MOST_TOKENS=tokens, MOST_WEIGHTS=weights)

"""Counting a call's launches and bytes, and testing its samples."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

LLAMA_VOCABULARY = 128_256


class Launches(TorchDispatchMode):
    """Each op of torch's or ours that is no view or allocation counts as one, as does each of an engine's kernels.

    Its bytes are the sizes of its arguments and results. So `verify` is charged for rows that it never reads, and no
    kernel for a second pass. Nothing runs but views, so real sizes are quick.
    """

    def __init__(self):
        super().__init__()
        self.names, self.bytes = [], 0

    def add(self, name, *values):
        tensors = {each.data_ptr(): each for each in tree_leaves(values) if isinstance(each, torch.Tensor)}
        self.names.append(name)
        self.bytes += sum(each.nbytes for each in tensors.values())

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **kwargs or {})
        if not (op.is_view or "empty" in op.__name__ or op.__name__.startswith(("_unsafe_view", "lift_fresh"))):
            self.add(op.name(), args, kwargs, results)
        return results

    def kernel(self, name, gives=lambda *args, **kwargs: None):
        """A stand-in for a kernel, which is only counted."""

        def launch(*args, **kwargs):
            self.add(name, args, kwargs, results := gives(*args, **kwargs))
            return results

        return launch

    @contextlib.contextmanager
    def counting(self):
        def launch(executor, *args, **kwargs):
            self.add(executor.fn.__name__, args, kwargs)

        with mock.patch.object(interpreter.GridExecutor, "__call__", launch), self:
            yield self

    def __str__(self):
        return f"{len(self.names)}; {self.bytes / 1e6:,.0f} MB"


def assert_follow(probs, rows, tokens):
    """Each token was sampled from its row of `probs`. At five deviations, and never one that is ruled out."""
    counts = torch.zeros_like(probs).index_put_((rows.long(), tokens.long()), torch.tensor(1.0), accumulate=True)
    expected = counts.sum(1, keepdim=True) * probs
    assert not counts[probs == 0].any()
    assert ((counts - expected).abs() <= 5 * (expected * (1 - probs)).clamp(min=0).sqrt() + 1).all()

"""The ops as a server uses them: from many threads, and for a long time."""

import copy
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import specops
from python_tests.backends import CPU_ONLY
from python_tests.ops.cases import OPS, examples, same_bits
from python_tests.ops.test_torch import DEVICES, heap_bytes

pytestmark = pytest.mark.parametrize("device", DEVICES)
THREADS, TOKENS, WINDOW, PAGE = 8, 4, 4, 4
PARENTS = [-1, 0, 0, 1, 2]


class Loop:
    """A toy model whose logits come from the last few tokens in its cache, beside a state that adds up all tokens.

    Every number is a small multiple of a power of two, so nothing is rounded, and the text can be checked exactly.
    """

    def __init__(self, steps, seed, device):
        with torch.device(device):
            self.weight, self.drafts = torch.randint(-8, 8, (TOKENS, TOKENS)) / 2, torch.randint(TOKENS, (97, 5))
            self.parents, self.cu_nodes, self.slots = torch.tensor(PARENTS), torch.tensor([0, 5]), torch.tensor([0])
            self.table = torch.arange(3 * steps // PAGE + 9)[None] % 5  # a ring, as the window lets pages go
            self.cache, self.embedding = torch.zeros(5, PAGE, 1, TOKENS), torch.eye(TOKENS)[:, None]
            self.prefix, self.state = torch.tensor([WINDOW]), torch.zeros(1, 1, 1, 1)
            self.q, self.ones, self.zero = torch.zeros(5, 1, TOKENS), torch.ones(5, 1, 1), torch.zeros(1)
            self.controls = dict(temperature=torch.ones(1), seeds=torch.tensor([seed]), top_p=torch.tensor([0.95]))
            self.emitted, self.root = torch.full((steps, 1, 3), -1), torch.tensor([0])

    def run(self, steps):
        paged, dt = (self.table, self.prefix), self.ones[..., 0]
        for step in steps:
            tokens = torch.cat([self.root, self.drafts[step % 97, 1:]])
            mask, _ = specops.tree_mask(self.parents, self.cu_nodes, 5)
            specops.kv_append(self.embedding[tokens], None, self.cache, None, *paged, self.cu_nodes)
            seen, _ = specops.tree_attention(self.q, self.cache, self.cache, *paged, self.cu_nodes, mask, window=WINDOW)
            logits = (seen.mT * self.weight).sum(1)  # cuBLAS would keep a workspace for each new stream
            emitted, path, lengths, _ = specops.verify(
                logits, tokens, self.parents, self.cu_nodes, 3, positions=self.prefix, **self.controls
            )
            specops.kv_compact([self.cache], *paged, path, lengths)
            x = tokens.float().view(5, 1, 1)
            specops.ssm_commit(
                [self.state], self.slots, [x], [dt], [self.zero], [self.ones], self.cu_nodes, path, lengths
            )
            self.prefix += lengths
            self.emitted[step], self.root = emitted, emitted[0, lengths - 1]

    def check(self):
        """Against plain decoding of every position at once, given the text before it."""
        text = torch.cat([self.root * 0, self.emitted[self.emitted >= 0]])
        count, rows = len(text) - 1, torch.arange(len(text), device=text.device)
        earlier = torch.nn.functional.pad(self.embedding[text[:-1], 0], (0, 0, WINDOW - 1, 0))
        logits = earlier.unfold(0, WINDOW, 1).mean(2) @ self.weight
        controls = {name: value.expand(count) for name, value in self.controls.items()}
        roots = rows[:-1] * 0 - 1
        plain = specops.verify(logits, text[:-1], roots, rows, 1, positions=rows[:-1] + WINDOW, **controls)[0]
        assert torch.equal(plain[:, 0], text[1:])
        assert self.state.item() == text[:-1].sum().item()
        assert count > 1.2 * len(self.emitted)


def memory(device):
    return heap_bytes() + (torch.cuda.memory_allocated() if device == "cuda" else 0)


def test_a_hundred_thousand_steps_stay_right_and_keep_no_memory(device):
    loop = Loop(100_000, 1, device)
    loop.run(range(1000))
    before = memory(device)
    loop.run(range(1000, 100_000))
    assert memory(device) - before < 100_000  # the smallest allocation takes 32 bytes
    loop.check()


def threaded_calls():
    """Large enough that the kernels start threads of their own."""
    cu_nodes, rows, cache = torch.arange(5) * 8, torch.arange(4), torch.randn(4, 300, 2, 32)
    yield "linear", dict(x=torch.randn(4, 512), weight=torch.randn(512, 512).bfloat16())
    yield "lm_head_topk", dict(hidden=torch.randn(4, 128), weight=torch.randn(4096, 128), k=4)
    paged = dict(k_cache=cache, v_cache=cache, block_table=rows[:, None], prefix_lens=rows + 280, cu_nodes=cu_nodes)
    yield "tree_attention", dict(q=torch.randn(32, 4, 32), **paged)
    trees = dict(tokens=torch.arange(32), parents=torch.arange(32) % 8 - 1, cu_nodes=cu_nodes, max_len=3)
    sampled = dict(temperature=torch.ones(4), seeds=rows, positions=rows, top_p=torch.full((4,), 0.9))
    yield "verify", dict(logits=torch.randn(32, 40_000), **trees, **sampled)


def outcome(op, arguments):
    """The results, and the arguments afterwards."""
    arguments = copy.deepcopy(arguments) if op in WRITING else arguments
    results = getattr(specops, op)(**arguments)
    return [leaf for leaf in tree_leaves((results, arguments if op in WRITING else ())) if torch.is_tensor(leaf)]


WRITING = [op for op in OPS if getattr(torch.ops.specops, op).default._schema.is_mutable]


def test_eight_threads_get_what_one_would_and_keep_no_memory(device):
    def calls():
        listed = [
            (op, each) for op, each in [*examples().items(), *threaded_calls()] if op not in CPU_ONLY or device == "cpu"
        ]
        listed = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), listed)
        return [(op, arguments, outcome(op, arguments)) for op, arguments in listed]

    def work(thread, rounds):
        stream = torch.cuda.Stream() if device == "cuda" else None
        start.wait(60)
        with torch.cuda.stream(stream):
            for turn in rounds:
                loops[thread].run(range(10 * turn, 10 * turn + 10))
                for op, arguments, expected in own[thread]:
                    assert all(map(same_bits, outcome(op, arguments), expected)), op

    own, loops = [calls() for _ in range(THREADS)], [Loop(200, seed, device) for seed in range(THREADS)]
    start = threading.Barrier(THREADS)
    if device == "cuda":
        torch.cuda.synchronize()
    used, threads = [], len(os.listdir("/proc/self/task"))
    for rounds in (range(3), range(3, 20)):
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(work, range(THREADS), [rounds] * THREADS))
        for _ in range(200):  # each one's OpenMP workers outlive it for a moment, with their scratch
            time.sleep(0.05 * (len(os.listdir("/proc/self/task")) > threads))
        used.append(memory(device))  # once the threads have ended, as malloc keeps a cache for each
    assert used[1] - used[0] < 100_000
    for loop in loops:
        loop.check()

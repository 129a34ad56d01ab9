"""Awkward inputs for the op tests: ragged, strided, and NaN wherever an op must not look."""

import itertools
import math
import mmap
import random
from dataclasses import dataclass

import torch

import specops
from python_tests.ops import mass_cases, quantized_cases
from specops.reference._shared import pack_bits

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
FLOAT8 = torch.float8_e4m3fn
NAN, INF = math.nan, math.inf
VOCABULARY = 128256  # Llama 3's


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def floats(values):
    return torch.tensor(values, dtype=torch.float32)


def bounds(counts):
    return ints([0, *itertools.accumulate(counts)])


def bits(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


def same_bits(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(bits(a), bits(b))


def scattered(tensor, rng):
    """The same indices, in either integer type, with gaps between them."""
    dtype = rng.choice([torch.int32, torch.int64]) if tensor.dtype == torch.int32 else tensor.dtype
    return spread(tensor.to(dtype), rng)


def spread(tensor, rng):
    step = rng.choice([1, 2, 3])
    view = torch.full((*tensor.shape, step), 12345, dtype=tensor.dtype)[..., step - 1]
    return view.copy_(tensor)


def padded_rows(tensor, rng):
    """The same rows, unaligned, with NaN before and after each."""
    before, after = rng.choice([(0, 0), (1, 2), (8, 8)])
    wide = torch.full((*tensor.shape[:-1], before + tensor.shape[-1] + after), NAN).to(tensor.dtype)
    return wide[..., before : before + tensor.shape[-1]].copy_(tensor)


def untouched(count, dtype):
    """Zeros that take no memory until they are written."""
    return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE), dtype=dtype)


def random_parents(count, rng, forest=False):
    deep = rng.random()
    return [i - 1 if i == 0 or rng.random() < deep else rng.randrange(-1 if forest else 0, i) for i in range(count)]


def nan_caches(layout, pages, page_size, heads, key_dim, value_dim, dtype):
    def full(*shape):
        return torch.full(shape, NAN).to(dtype)

    if layout == "hnd":
        return tuple(full(pages, heads, page_size, dim).transpose(1, 2) for dim in (key_dim, value_dim))
    if layout == "fused":
        return full(pages, page_size, heads, key_dim + value_dim).split([key_dim, value_dim], -1)
    if layout == "mla":
        keys = full(pages, page_size, heads, key_dim)
        return keys, keys[..., :value_dim]
    return tuple(full(pages, page_size, heads, dim) for dim in (key_dim, value_dim))


@dataclass
class PagedBatch:
    counts: list
    prefixes: list
    rows: int
    pages: int
    page_size: int
    block_table: torch.Tensor
    prefix_lens: torch.Tensor
    cu_nodes: torch.Tensor

    @property
    def arguments(self):
        return self.block_table, self.prefix_lens, self.cu_nodes

    def fill(self, cache):
        """Random values at the positions in use; the other slots keep what they hold."""
        for request, (prefix, count) in enumerate(zip(self.prefixes, self.counts, strict=True)):
            positions = torch.arange(prefix + count if prefix >= 0 else 0)
            where = self.block_table[request, positions // self.page_size].long(), positions % self.page_size
            cache[where] = torch.randn(len(positions), *cache.shape[2:]).to(cache.dtype)


def paged_batch(counts, prefixes, page_size, rng, padding=0):
    """Pages in shuffled order; table entries that are not in use point far outside the cache."""
    needs = [-(-(p + c) // page_size) if p >= 0 else 0 for p, c in zip(prefixes, counts, strict=True)]
    pages = sum(needs) + 1
    free = rng.sample(range(pages), pages)
    table = [[free.pop() if i < need else rng.choice([-7, 10**9]) for i in range(max(needs) + 1)] for need in needs]
    tensors = (scattered(tensor, rng) for tensor in (ints(table), ints(prefixes), bounds(counts)))
    return PagedBatch(counts, prefixes, sum(counts) + padding, pages, page_size, *tensors)


def random_paged_batch(rng, most_nodes, most_prefix):
    counts = [rng.choice([0, 1, rng.randint(1, most_nodes), most_nodes]) for _ in range(rng.randint(1, 3))] + [2]
    prefixes = [rng.choice([-1, 0, rng.randint(1, most_prefix), most_prefix]) for _ in counts[1:]] + [most_prefix // 2]
    return paged_batch(counts, prefixes, rng.choice([1, 3, 16, 64]), rng, padding=rng.choice([0, 3]))


def examples(dtype=torch.float32, vocabulary=40):
    """One valid call of each op, by keyword, with its optional arguments given."""
    from python_tests.ops import recurrent_cases  # which imports this module

    batch = paged_batch([3, 2], [5, 2], 4, random.Random(0))
    paged = dict(block_table=batch.block_table.contiguous(), prefix_lens=ints([5, 2]))
    tree = dict(parents=ints([-1, 0, 0, -1, 0]), cu_nodes=ints([0, 3, 5]))

    def caches():
        return {name: torch.randn(batch.pages, 4, 2, 16).to(dtype) for name in ("k_cache", "v_cache")}

    def activations(*shape):
        return torch.randn(shape).to(dtype)

    def logits():
        return activations(5, vocabulary)

    ids = torch.arange(vocabulary)
    paths = dict(cu_nodes=tree["cu_nodes"], path=ints([[0, 2], [0, -1]]), lengths=ints([2, 1]))
    filters = dict(temperature=floats([1, 0.5]), top_k=ints([0, 9]), top_p=floats([0.9, 1]), min_p=floats([0, 0.01]))
    seeds, allowed = ints([1, 2], torch.int64), torch.full((5, -(-vocabulary // 32)), -1).int()
    edits = dict(
        stop_tokens=ints([[7], [-1]]), slots=ints([1, 0]), filter_order="vllm", min_tokens=ints([1, 0]),
        repetition_penalty=floats([1.2, 1]), presence_penalty=floats([0, 0.3]), frequency_penalty=floats([0.1, 0.2]),
        output_counts=torch.randint(2, (2, vocabulary)).int(), prompt_mask=allowed[:2] * ints([[-5], [-9]]),
        bias_tokens=ints([[3], [-1]]), bias_values=floats([[2], [0]]),
    )  # fmt: skip
    scales = dict(k_scale=floats([0.5, 2]), v_scale=floats([1.5]))
    candidates = dict(scores=-torch.rand(2, 3), tokens=ints([[4, 5, 6]] * 2), parents=ints([[-1, 0, 0], [-1, 0, 1]]))
    calls = {
        "lm_head_topk": dict(
            hidden=activations(2, 16), weight=activations(40, 16), k=3, rows=torch.arange(3, 33),
            token_ids=torch.arange(40) + 5, bias=activations(40), scale=torch.rand(40),
            allowed=pack_bits(torch.rand(2, 45) < 0.9), temperature=floats([0, 0.5]), seeds=seeds,
            positions=ints([5, 2]), entropy=torch.zeros(2), noise=torch.zeros(2, 3),
        ),
        "tree_select": dict(**candidates, max_nodes=3, batch_budget=3),
        "tree_grow": dict(
            **candidates, read=ints([[0, 1, 2]] * 2), mask=ints([[3], [5], [3], [7]]),
            child_tokens=torch.randint(9, (4, 3)), child_logprobs=-torch.rand(4, 3), width=2,
        ),
        "tree_merge": dict(
            **candidates, other_scores=-torch.rand(2, 2), other_tokens=ints([[4, 6]] * 2),
            other_parents=ints([[-1, 0]] * 2),
        ),
        "block_tree": dict(
            roots=ints([4, 5]), tokens=torch.arange(24).view(2, 3, 4), logprobs=-torch.rand(2, 3, 4) - 1, max_nodes=6,
            batch_budget=8, max_children=3, predecessors=activations(40, 20), successors=activations(40, 20),
            gates=activations(2, 3, 20), temperature=floats([0, 0.5]), seeds=seeds, positions=ints([5, 2]),
            drawn="without_replacement",
        ),
        "tree_mask": dict(**tree, max_nodes=3, chain=ints([0, 1])),
        "kv_append": dict(
            k=activations(5, 2, 16), v=activations(5, 2, 16), **caches(), **paged, cu_nodes=tree["cu_nodes"], **scales
        ),
        "tree_attention": dict(
            q=activations(5, 4, 16), **caches(), **paged, cu_nodes=tree["cu_nodes"],
            mask=specops.reference.tree_mask(**tree, max_nodes=3)[0],
            scale=0.3, window=4, softcap=20.0, sinks=torch.randn(4), **scales, chain=ints([0, 1]),
        ),
        "merge_attention": dict(outs=[activations(5, 4, 16) for _ in "ab"], lses=[torch.randn(5, 4) for _ in "ab"]),
        "kv_compact": dict(
            caches=list(caches().values()), **paged, path=ints([[0, 2], [0, 1]]), lengths=ints([2, 2]),
            chain=ints([0, 0]),
        ),
        "verify": dict(
            logits=logits(), tokens=ints([0, 1, 2, 3, 4]), **tree, max_len=3,
            **filters, **edits, seeds=seeds, positions=ints([5, 2]), allowed=allowed, max_tokens=ints([9, 9]),
            drawn="without_replacement", rule="traversal", draft_rows=ints([0, 1, 2, 3, 4]),
            draft_logits=torch.randn(5, 30), draft_columns=ids - 5, draft_temperature=floats([1, 2]),
            draft_floors=-torch.rand(5), draft_allowed=allowed, chain=ints([0, 0]),
        ),
        "draw_children": dict(
            logits=logits(), k=3, drawn="with_replacement", **filters, seeds=seeds, positions=ints([5] * 5),
            nodes=ints([0, 1, 2, 0, 1]), depths=ints([0, 1, 1, 0, 1]), allowed=allowed, token_ids=ids + 5,
            slots=ints([1, 1, 1, 0, 0]), filter_order="sglang",
        ),
        "token_logprobs": dict(
            logits=logits(), tokens=ints([[3, 9], [1, -1]]), **paths, n=2, **filters, **edits, allowed=allowed
        ),
        "token_stats": dict(
            logits=logits(), tokens=ints([0, 1, 2, 3, 4]), **tree, neighbours=torch.arange(15).view(5, 3),
            rows=ints([4, 1, -1, 0, 2]), **filters, allowed=allowed, slots=ints([1, 0]), filter_order="vllm",
        ),
        "verify_relaxed": dict(
            logits=logits(), tokens=ints([0, 1, 2, 3, 4]), **tree, max_len=3, rule="first",
            accept=floats([0, 0, 0.7, 0, 0]), scores=torch.rand(5), excluded=torch.arange(15).view(5, 3), **filters,
            seeds=seeds, positions=ints([5, 2]), allowed=allowed, stop_tokens=ints([[7], [-1]]),
            max_tokens=ints([9, 9]),
            draft_rows=ints([0, 1, 2, 3, 4]), draft_logits=torch.randn(5, 30), draft_columns=ids - 5,
            draft_temperature=floats([1, 2]), draft_floors=-torch.rand(5), draft_allowed=allowed, slots=ints([1, 0]),
        ),
        "gather_path": dict(values=activations(5, 2, 16), **paths),
        "linear": dict(x=torch.randn(3, 16), weight=activations(7, 16), bias=activations(7)),
        "expert_linear": dict(
            x=torch.randn(3, 16), weight=activations(4, 7, 16), experts=torch.tensor([[3, 0], [1, 3], [0, 1]]),
            bias=activations(4, 7),
        ),
        "quantize_weight": dict(weight=activations(19, 40), bits=4, importance=torch.rand(40) + 1),
        **recurrent_cases.examples(dtype),
        **quantized_cases.examples(dtype),
    }  # fmt: skip
    return calls | {"attention_mass": mass_cases.example(calls["tree_attention"])}


OPS = ["tree_mask", "kv_append", "tree_attention", "kv_compact", "verify", "linear"]
OPS += ["draw_children", "token_logprobs", "gather_path", "lm_head_topk", "tree_select", "tree_grow", "tree_merge"]
OPS += ["ssm_tree_scan", "ssm_commit", "ssm_commit_scan", "delta_tree_scan", "delta_commit", "delta_commit_scan"]
OPS += ["conv_tree_scan", "conv_commit", "merge_attention", "token_stats", "verify_relaxed"]
OPS += ["attention_mass", "expert_linear", "quantize_weight", "block_tree", *quantized_cases.OPS]

"""The calls that the GPU table describes and the sweep tunes. Each is built on demand, on torch's default device."""

import itertools
import math
from functools import partial
from typing import NamedTuple

import torch

from python_tests.gpu.scan_cases import SCAN_SIZES
from python_tests.ops.recurrent_cases import Layer, commit_arguments, path_to
from specops import _library, quantized, reference

VOCABULARY, PAGE, PATH = 128_256, 16, [0, 2, 6, 14, 30]  # the accepted nodes, in a binary tree
BF16 = torch.bfloat16


class Call(NamedTuple):
    op: str
    arguments: dict

    def split(self):
        """Positional arguments by position, as the dispatcher passes them."""
        schema, rest = getattr(_library.ops, self.op).default._schema, dict(self.arguments)
        return [rest.pop(each.name) for each in schema.arguments if not each.kwarg_only], rest

    def plan(self, chip):
        from specops._triton.launching import find_planner

        args, kwargs = self.split()
        return find_planner(_library.TRITON_PLANNERS[self.op])(chip, *args, **kwargs)


def _ints(values):
    return torch.tensor(values, dtype=torch.int32)


def _parents(nodes):
    return [(node - 1) // 2 for node in range(nodes)]


def _bounds(requests, nodes):
    return _ints(range(0, (requests + 1) * nodes, nodes))


def _trees(requests, nodes):
    seen = [sum(1 << above for above in path_to(_parents(nodes), node)) for node in range(nodes)]
    words = [[bits >> first & 0xFFFFFFFF for first in range(0, nodes, 32)] for bits in seen]
    return dict(cu_nodes=_bounds(requests, nodes), mask=torch.tensor(words * requests).int())


def _paths(requests):
    return dict(path=_ints([PATH] * requests), lengths=_ints([len(PATH)] * requests))


def _pages(requests, nodes, prefix):
    table = torch.randperm(requests * -(-(prefix + nodes) // PAGE)).int().view(requests, -1)
    return dict(block_table=table, prefix_lens=_ints([prefix] * requests))


def _candidates(requests, count):
    parents = _ints([_parents(count)] * requests)
    return dict(scores=-parents.float(), tokens=parents.abs(), parents=parents)


def _logits(rows):
    return torch.empty(rows, VOCABULARY, dtype=BF16)


def _sampling(requests):
    return dict(temperature=torch.ones(requests), seeds=_ints(range(requests)), positions=_ints([0] * requests))


def attention(requests, nodes, mla=False, prefix=4096, heads=None):
    pages, (heads, kv_heads) = _pages(requests, nodes, prefix), heads or ((16, 1) if mla else (32, 8))
    keys = torch.randn(pages["block_table"].numel(), PAGE, kv_heads, 576 if mla else 128, dtype=BF16)
    q = torch.randn(requests * nodes, heads, keys.shape[3], dtype=BF16)
    caches = dict(k_cache=keys, v_cache=keys[..., :512] if mla else torch.randn_like(keys))
    return Call("tree_attention", dict(q=q, **caches, **pages, **_trees(requests, nodes)))


def mass(requests, nodes, prefix=4096, heads=None):
    given = attention(requests, nodes, prefix=prefix, heads=heads).arguments
    del given["v_cache"]
    lse = torch.full(given["q"].shape[:2], math.log(prefix) + 0.5)  # what normal scores give
    return Call("attention_mass", dict(given, lse=lse, block=PAGE))


def quantized_attention(requests, nodes, bits, pages=256, heads=(32, 8)):
    page = reference.quantized.quantize(*torch.randn(2, 1, quantized.GROUP, heads[1], 128))
    table, q = torch.randperm(requests * pages).view(requests, -1), torch.randn(requests * nodes, heads[0], 128)
    batch = dict(plane_table=table, page_counts=_ints([pages] * len(q)), cu_nodes=_bounds(requests, nodes))
    return Call("quantized_attention", dict(q=q.to(BF16), planes=page.repeat(table.numel(), 1, 1), **batch, bits=bits))


def _kv_quantize():
    (k_cache, v_cache), groups = torch.randn(2, 64, PAGE, 8, 128, dtype=BF16), torch.arange(8)
    pages = dict(planes=quantized.empty_planes(8, 8, 128), block_table=torch.arange(64).view(8, 8), targets=groups)
    return Call("kv_quantize", dict(k_cache=k_cache, v_cache=v_cache, **pages))


def head(queries, rows=32_768, depth=4096):
    hidden, weight = torch.randn(queries, depth, dtype=BF16) / depth**0.5, torch.randn(rows, depth, dtype=BF16)
    return Call("lm_head_topk", dict(hidden=hidden, weight=weight, k=10))


def _loss(op, kind):
    logits, target = torch.empty(2, 128, VOCABULARY)
    given = dict(logits=logits, target=target, kind=kind, k=10, temperature=1.0)
    return Call(op, given | (dict(summary=torch.empty(128, 6), first=0, upstream=None) if op == "_loss_slopes" else {}))


def scan(kind, fused=False, requests=32, nodes=32, sizes=None):
    layer = Layer(kind, requests * nodes, sizes or SCAN_SIZES[kind], BF16, slots=requests)
    batch = dict(slots=_ints(range(requests)), **_trees(requests, nodes))
    if not fused:
        return Call(f"{layer.family}_tree_scan", layer.arguments(**batch))
    last = dict(last_starts=batch["cu_nodes"][:-1], **_paths(requests))
    return Call(f"{layer.family}_commit_scan", layer.fused_arguments(layer.changed(), **batch, **last))


def _commit(kind):
    layer = Layer(kind, 32 * 32, SCAN_SIZES[kind], BF16, slots=32)
    batch = dict(slots=_ints(range(32)), cu_nodes=_bounds(32, 32), **_paths(32))
    return Call(f"{layer.family}_commit", commit_arguments([layer], **batch))


def _caches(count):
    return list(torch.empty(count, 8 * 64 // PAGE, PAGE, 8, 128, dtype=BF16))


def _kv_append():
    (k, v), (k_cache, v_cache) = torch.empty(2, 512, 8, 128, dtype=BF16), _caches(2)
    batch = dict(cu_nodes=_bounds(8, 64), **_pages(8, 64, 0))
    return Call("kv_append", dict(k=k, v=v, k_cache=k_cache, v_cache=v_cache, **batch))


def _verify(requests):
    parents = _ints(_parents(64) * requests)
    tree = dict(tokens=parents.abs(), parents=parents, cu_nodes=_bounds(requests, 64), max_len=8)
    return Call("verify", dict(logits=_logits(requests * 64), **tree, **_sampling(requests)))


def _token_stats():
    given = _verify(8).arguments
    return Call("token_stats", {name: given[name] for name in ("logits", "tokens", "parents", "cu_nodes")})


def _token_logprobs():
    paths = _paths(8)
    return Call(
        "token_logprobs", dict(logits=_logits(512), cu_nodes=_bounds(8, 64), tokens=paths["path"], **paths, n=5)
    )


def _merge_attention():
    outs, lses = torch.empty(2, 512, 32, 128, dtype=BF16), torch.empty(2, 512, 32)
    return Call("merge_attention", dict(outs=list(outs), lses=list(lses)))


def _tree_grow():
    level = dict(read=_ints([range(21)] * 8), mask=_ints([[1]] * 80), child_tokens=_ints([range(10)] * 80))
    return Call("tree_grow", dict(**_candidates(8, 111), **level, child_logprobs=torch.zeros(80, 10), width=10))


def _tree_merge():
    other = {f"other_{name}": values for name, values in _candidates(8, 64).items()}
    return Call("tree_merge", _candidates(8, 256) | other)


def _block_tree():
    block = dict(roots=_ints([0] * 8), tokens=_ints([[range(16)] * 15] * 8), logprobs=torch.zeros(8, 15, 16))
    table = torch.empty(128_256, 256, dtype=BF16)
    return Call("block_tree", dict(**block, max_nodes=64, predecessors=table, successors=table))


LAYERS = {"mamba1": "Mamba-1", "mamba2": "Mamba-2", "gdn": "Gated DeltaNet", "kda": "KDA", "conv": "convolution"}

TRITON_CALLS = {
    "Llama-3 8B, 8 trees of 64": partial(attention, 8, 64),
    "Llama-3 8B, 1 tree of 16": partial(attention, 1, 16),
    "DeepSeek MLA, 8 trees of 64": partial(attention, 8, 64, mla=True),
    "DeepSeek MLA, 8 trees of 4": partial(attention, 8, 4, mla=True),
    "by page, 8 roots": partial(mass, 8, 1),
    "by page, 1 tree of 16": partial(mass, 1, 16),
    "Llama-3 8B, 1 node, 32K at 4 bits": partial(quantized_attention, 1, 1, 4),
    "Llama-3 8B, 1 tree of 16, 32K at 8 bits": partial(quantized_attention, 1, 16, 8),
    "10 queries": partial(head, 10),
    "64 queries": partial(head, 64),
    **{
        LAYERS[kind] + ", with its commit" * fused: partial(scan, kind, fused)
        for kind, fused in [*zip(LAYERS, itertools.repeat(False)), ("mamba2", True), ("gdn", True)]
    },
}

# In Triton, with no settings.
UNTUNED_CALLS = {
    "Llama-3 8B, 8 groups": _kv_quantize,
    "128 tokens, forward KL": partial(_loss, "_loss_summaries", "forward_kl"),
    "128 tokens, top 10": partial(_loss, "_loss_summaries", "top_k"),
    "128 tokens, forward KL's gradient": partial(_loss, "_loss_slopes", "forward_kl"),
}

CUDA_CALLS = {
    "8 trees of 64": [
        lambda: Call("tree_mask", dict(parents=_ints(_parents(64) * 8), cu_nodes=_bounds(8, 64), max_nodes=64)),
        lambda: Call("tree_select", dict(**_candidates(8, 256), max_nodes=64)),
        _kv_append,
        partial(_verify, 8),
        _token_logprobs,
        _token_stats,
        lambda: Call("verify_relaxed", _verify(8).arguments | dict(accept=torch.ones(512).bool())),
    ],
    "1 tree of 64": [partial(_verify, 1)],
    "8 paths, 32 layers": [lambda: Call("kv_compact", dict(caches=_caches(64), **_pages(8, 64, 0), **_paths(8)))],
    "8 paths, rows of 4,096": [
        lambda: Call(
            "gather_path", dict(values=torch.empty(512, 4096, dtype=BF16), cu_nodes=_bounds(8, 64), **_paths(8))
        )
    ],
    "2 parts of 512 rows, 32 heads": [_merge_attention],
    "10 rows, 10 children": [lambda: Call("draw_children", dict(logits=_logits(10), k=10))],
    "8 levels of 10 x 10": [_tree_grow],
    "8 pairs, of 256 and 64": [_tree_merge],
    "8 trees of 64, from 15 x 16 at rank 256": [_block_tree],
    **{name: [partial(_commit, kind)] for kind, name in LAYERS.items()},
}

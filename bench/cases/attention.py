"""We read bfloat16 from shuffled pages. PyTorch gets dense keys and values, with a group's heads folded into rows."""

from dataclasses import astuple, dataclass
from functools import partial

import torch
from torch.nn.attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

import specops
from bench.case import DEEPSEEK, LLAMA_8B, LLAMA_70B, QWEN3, TINY, Case, Model, Rival, noise, seen_by, with_compiled
from bench.rates import Work
from specops.reference.attention import keys_seen
from specops.runtime.cache import PAGE_SIZE as RUNTIME_PAGE_SIZE

PAGE_SIZE = 16
SMOLLM_360M = Model("SmolLM2 360M", 32, 960, 49_152, 15, 5, 64, 64)
SMOLLM_1700M = Model("SmolLM2 1.7B", 24, 2048, 49_152, 32, 32, 64, 64)


@dataclass(frozen=True, kw_only=True)
class Paged(Case):
    prefix: int = 4096

    page_size = PAGE_SIZE

    @property
    def pages_each(self):
        return -(-(self.prefix + self.nodes) // self.page_size)

    @property
    def slot_bytes(self):
        """Of one position in one layer. MLA's values are a slice of its keys."""
        return 2 * self.model.kv_heads * (self.model.key_dim + self.model.value_dim * (not self.model.is_mla))

    def cache(self):
        return noise(self.requests * self.pages_each, self.page_size, self.model.kv_heads, self.model.key_dim)

    def batch(self):
        table = torch.randperm(self.requests * self.pages_each, dtype=torch.int32).view(self.requests, -1)
        return dict(block_table=table, prefix_lens=torch.full_like(table[:, 0], self.prefix))


def dense(case, dtype, q, k_cache, v_cache, block_table, **_):
    """Queries `[B, Hkv, nodes * group, D]`, the keys and values that some row sees, and what each row sees."""
    group, sees = case.model.heads // case.model.kv_heads, case.sees()
    seen = sees.any(0).nonzero()[:, 0]
    k, v = (c[block_table].flatten(1, 2)[:, seen].transpose(1, 2).to(dtype).contiguous() for c in (k_cache, v_cache))
    rows = q.view(case.requests, case.nodes, -1, group, q.shape[2]).transpose(1, 2).flatten(2, 3).to(dtype)
    return rows, k, v, sees[:, seen].repeat_interleave(group, 0)


def unfolded(case, job, out):
    return out.unflatten(2, (case.nodes, -1)).transpose(1, 2).reshape(case.rows, case.model.heads, -1)


def bind_sdpa(case, dtype, **inputs):
    *tensors, sees = dense(case, dtype, **inputs)
    return partial(scaled_dot_product_attention, *tensors, sees.to(dtype).log())


def by_products(q, k, v, bias):
    return (q * q.shape[-1] ** -0.5 @ k.mT + bias).softmax(-1) @ v


def bind_products(case, **inputs):
    return partial(by_products, *bind_sdpa(case, torch.float32, **inputs).args)


def bind_flex(case, **inputs):
    *tensors, sees = dense(case, torch.bfloat16, **inputs)
    blocks = flex_attention.create_block_mask(lambda b, h, i, j: sees[i, j], None, None, *sees.shape, sees.device)
    return partial(partial(flex_attention.flex_attention), *tensors, block_mask=blocks)


class TreeAttention(Paged):
    op = "tree_attention"
    is_local = False
    tolerance = 8e-3
    rivals = (
        Rival("SDPA, bfloat16", partial(bind_sdpa, dtype=torch.bfloat16), unfolded),
        Rival("SDPA, float32", partial(bind_sdpa, dtype=torch.float32), unfolded, devices=("cpu",)),
        *with_compiled(Rival("two products, float32", bind_products, unfolded, devices=("cpu",))),
        Rival("FlexAttention", bind_flex, unfolded, devices=("cuda",)).compiled(),
    )

    def shape(self):
        return f"{super().shape()}, prefix {self.prefix:,}"

    def sees(self):
        """bool `[nodes, prefix + nodes]`, the same for each request."""
        return torch.nn.functional.pad(seen_by(self.mask()[: self.nodes], self.nodes), (self.prefix, 0), value=True)

    def keys(self):
        """How many a request reads, and how many a row must multiply."""
        return self.prefix + self.nodes, self.prefix + 1

    def work(self):
        width, (read, each) = self.model.heads * (self.model.key_dim + self.model.value_dim), self.keys()
        return Work(
            self.requests * read * self.slot_bytes, copied=self.rows * width, flops=2 * self.rows * width * each
        )

    def inputs(self):
        q, k_cache = noise(self.rows, self.model.heads, self.model.key_dim), self.cache()
        v_cache = k_cache[..., : self.model.value_dim] if self.model.is_mla else self.cache()
        return dict(q=q, k_cache=k_cache, v_cache=v_cache, **self.batch(), cu_nodes=self.cu_nodes(), mask=self.mask())

    def outcome(self, job, result):
        return result[0]


@dataclass(frozen=True, kw_only=True)
class LatentAttention(TreeAttention):
    """MLA, in the pages that engines give it. Their kernels take only chains."""

    is_chain: bool = True

    page_size = 64

    def shape(self):
        return f"{super().shape()}, {'chains' if self.is_chain else 'trees'} in pages of {self.page_size}"

    def parents(self):
        chains = torch.arange(-1, self.nodes - 1, dtype=torch.int32).repeat(self.requests)
        return chains if self.is_chain else super().parents()


@dataclass(frozen=True, kw_only=True)
class RuntimeAttention(TreeAttention):
    """The cache as our runtime has it on a CPU: float32, and head by head within a page."""

    is_invariant: bool = False  # as under quantised weights, whose cache is bfloat16

    page_size = RUNTIME_PAGE_SIZE
    devices = ("cpu",)
    rivals = (Rival("SDPA, float32", partial(bind_sdpa, dtype=torch.float32), unfolded),)

    def shape(self):
        return f"{super().shape()}, the runtime's cache{', invariant' * self.is_invariant}"

    @property
    def slot_bytes(self):
        return (1 if self.is_invariant else 2) * super().slot_bytes

    def cache(self):
        dtype = torch.bfloat16 if self.is_invariant else torch.float32
        return super().cache().to(dtype).transpose(1, 2).contiguous().transpose(1, 2)

    def inputs(self):
        inputs = super().inputs()
        return inputs | dict(q=inputs["q"].float())

    def bind(self, **inputs):
        job = super().bind(**inputs)
        op = torch.ops.specops._invariant_attention.default if self.is_invariant else job.func
        return partial(op, *job.args, **job.keywords)


@dataclass(frozen=True, kw_only=True)
class LocalAttention(TreeAttention):
    """The first keys and a window, or else chunks. The rivals get a cache of only the keys that are seen."""

    keep_first: int = 0
    window: int = 0
    chunk: int = 0

    is_local = True

    def shape(self):
        local = f"chunks of {self.chunk:,}" if self.chunk else f"first {self.keep_first:,} and last {self.window:,}"
        return f"{super().shape()}, {local}"

    def windows(self):
        positions = self.prefix + specops.tree_mask(self.parents(), self.cu_nodes(), self.nodes)[1]
        return positions % self.chunk + 1 if self.chunk else torch.full_like(positions, self.window)

    def sees(self):
        sees = keys_seen(self.prefix, self.mask()[: self.nodes], self.windows()[: self.nodes], self.keep_first)
        return sees[:, : self.prefix + self.nodes]

    def keys(self):
        sees = self.sees()
        return int(sees.any(0).sum()), int(sees.sum()) // self.nodes

    def stored_bytes(self):
        return self.requests * (self.prefix + self.nodes) * self.slot_bytes

    def inputs(self):
        local = dict(windows=self.windows()) if self.chunk else dict(window=self.window, keep_first=self.keep_first)
        return super().inputs() | local


def bind_sdpa_twice(case, q, block_table, **caches):
    parts = zip(case.parts(), q.tensor_split([case.nodes]), block_table.tensor_split([1]), strict=True)
    jobs = [
        bind_sdpa(part, q.dtype, q=rows, block_table=table[:, : part.pages_each], **caches)
        for part, rows, table in parts
    ]
    return partial(lambda *calls: [scaled_dot_product_attention(*call) for call in calls], *(job.args for job in jobs))


def joined(case, job, outs):
    return torch.cat([unfolded(part, job, out) for part, out in zip(case.parts(), outs, strict=True)])


@dataclass(frozen=True, kw_only=True)
class RaggedAttention(TreeAttention):
    """One long request among short ones."""

    short: int = 512

    rivals = (Rival("SDPA, a call for each length", bind_sdpa_twice, joined),)

    def shape(self):
        return f"{super().shape()} for one and {self.short:,} for the rest"

    def parts(self):
        sizes = (1, self.prefix), (self.requests - 1, self.short)
        return [TreeAttention(model=self.model, nodes=self.nodes, requests=count, prefix=each) for count, each in sizes]

    def work(self):
        return Work(*map(sum, zip(*(astuple(part.work()) for part in self.parts()), strict=True)))

    def cache(self):
        return torch.cat([part.cache() for part in self.parts()])

    def batch(self):
        long, short = (part.batch() for part in self.parts())
        unused = (0, self.pages_each - short["block_table"].shape[1])
        short["block_table"] = torch.nn.functional.pad(short["block_table"] + self.pages_each, unused)
        return {name: torch.cat([long[name], short[name]]) for name in long}


def by_softmax(outs, lses):
    return (outs * lses.softmax(0)[..., None]).sum(0).to(outs.dtype), lses.logsumexp(0)


def bind_softmax(case, outs, lses):
    return partial(by_softmax, torch.stack(outs), torch.stack(lses))


@dataclass(frozen=True, kw_only=True)
class MergeAttention(Case):
    parts: int = 2

    op = "merge_attention"
    rivals = with_compiled(Rival("softmax, then a sum", bind_softmax))
    tolerance = 0.02

    def shape(self):
        return f"{super().shape()}, {self.parts} parts"

    def work(self):
        each = self.rows * self.model.heads * (2 * self.model.value_dim + 4)
        return Work(read=(self.parts - 1) * each, copied=each)

    def inputs(self):
        shape = self.parts, self.rows, self.model.heads
        return dict(outs=list(noise(*shape, self.model.value_dim)), lses=list(torch.randn(shape)))


CASES = [
    TreeAttention(model=TINY, requests=1, nodes=1, prefix=4),
    *(TreeAttention(requests=1, nodes=nodes, main=nodes < 256) for nodes in (1, 4, 32, 256)),
    TreeAttention(requests=8, nodes=8, main=True),
    TreeAttention(requests=32, nodes=1),
    TreeAttention(requests=32, nodes=64, prefix=8192),
    TreeAttention(requests=256, nodes=4, prefix=512),
    *(TreeAttention(requests=1, nodes=4, prefix=prefix) for prefix in (512, 32_768, 131_072)),
    *(TreeAttention(model=SMOLLM_1700M, requests=1, nodes=nodes) for nodes in (1, 4)),
    *(
        RuntimeAttention(model=model, requests=1, nodes=nodes, prefix=prefix, is_invariant=is_invariant)
        for model in (SMOLLM_1700M, SMOLLM_360M, LLAMA_8B)
        for nodes, prefix, is_invariant in [
            (1, 128, False),
            (1, 4096, False),
            (4, 4096, False),
            (1, 4096, True),
            (4, 4096, True),
        ]
    ),
    RaggedAttention(requests=32, nodes=4, prefix=32_768),
    TreeAttention(model=LLAMA_70B, requests=1, nodes=8),
    TreeAttention(model=QWEN3, requests=8, nodes=4),
    TreeAttention(model=DEEPSEEK, requests=1, nodes=4, main=True),
    TreeAttention(model=DEEPSEEK, requests=32, nodes=4, prefix=8192),
    LocalAttention(requests=1, nodes=4, prefix=32_768, keep_first=4, window=4092),
    LocalAttention(requests=1, nodes=4, prefix=32_768, keep_first=2048, window=2048),
    LocalAttention(requests=1, nodes=4, prefix=32_700, chunk=8192),
    LocalAttention(requests=1, nodes=4, prefix=32_767, chunk=8192),  # the tree crosses an edge
    MergeAttention(model=TINY, requests=1, nodes=4),
    MergeAttention(main=True),
    MergeAttention(requests=32, nodes=64, parts=8),
]

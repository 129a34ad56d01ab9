"""Where a pass's tokens lie in the cache, and what each attends to."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specops._library import ops
from specops.ops.tree import tree_mask
from specops.runtime.architecture import AttentionLayer
from specops.runtime.cache import Cache
from specops.runtime.recurrent import Scans
from specops.runtime.transfer import send
from specops.runtime.vision import Images


class View(NamedTuple):
    """The keys that a layer attends to."""

    block_table: Tensor
    prefix_lens: Tensor
    window: int
    keep_first: int = 0


class Attention(NamedTuple):
    """What a layer has just computed: with its plan, the arguments of `attention_mass`."""

    plan: "Plan"
    layer: int
    q: Tensor
    keys: Tensor
    lse: Tensor
    options: dict[str, Any]


Watcher = Callable[[Attention], None]


@dataclass(frozen=True)
class Plan:
    cache: Cache
    sequences: Sequence[Any]
    bounds: list[int]  # cu_nodes, on the host
    tokens: Tensor
    positions: Tensor
    parents: Tensor
    cu_nodes: Tensor
    mask: Tensor | None  # None for chains
    block_table: Tensor
    prefix_lens: Tensor
    append_at: Tensor  # the prefix's length, plus the nodes of the tree that are stored already
    scans: Scans | None  # if the model has recurrent layers
    text_lengths: Tensor | None = None  # by row, in a prefill: some rotary embeddings depend on the prompt's length
    images: Images | None = None  # among its rows
    ahead: Tensor | None = None  # how many later tokens each row sees, inside an image
    view: Callable[[int, int], View] | None = None  # a drafter's smaller one, for a layer and its own window
    watcher: Watcher | None = None

    @staticmethod
    def of(
        cache: Cache,
        trees: dict[Any, tuple[list[int], list[int]]],
        prefixes: Sequence[int],
        last_position: int,
        is_recurrent: bool = False,
    ) -> "Plan":
        """For each sequence's tokens and parents, after a prefix of that length."""
        tokens, parents, positions, bounds, ends, is_chain = [], [], [], [0], [], True
        for (own, above), prefix in zip(trees.values(), prefixes, strict=True):
            places: list[int] = []
            for parent in above:
                places.append(prefix if parent < 0 else places[parent] + 1)
            tokens += own
            parents += above
            positions += places
            bounds.append(len(tokens))
            ends.append(prefix + len(own))
            is_chain &= places[-1] + 1 == ends[-1]
        slots = [*map(cache.slot, trees)] if is_recurrent else []
        columns = tokens, [min(at, last_position) for at in positions], parents, bounds, prefixes, slots
        sent = send([*itertools.chain(*columns)], cache.device).split_with_sizes([*map(len, columns)])
        nodes, (cu_nodes, prefix_lens, slot_ids) = (sent[0], sent[1], sent[2]), sent[3:]
        most = max(end - start for start, end in itertools.pairwise(bounds))
        mask = None if is_chain else tree_mask(sent[2], cu_nodes, most)[0]
        scans = Scans(slot_ids, prefix_lens == 0 if 0 in prefixes else None) if is_recurrent else None
        table = cache.block_table(list(trees), prefixes, ends)
        return Plan(cache, list(trees), bounds, *nodes, cu_nodes, mask, table, prefix_lens, prefix_lens, scans)

    def level(self, tokens: Tensor, mask: Tensor, stored: int, depths: Tensor | int) -> "Plan":
        """More nodes of the trees, as many for each, after those stored. Nothing here waits for the device."""
        width = len(tokens) // len(self.sequences)
        return dataclasses.replace(
            self, bounds=[*range(0, len(tokens) + 1, width)], tokens=tokens, mask=mask,
            positions=for_each_row(self.prefix_lens, width) + depths,
            cu_nodes=torch.arange(0, len(tokens) + 1, width, device=tokens.device), append_at=self.prefix_lens + stored,
        )  # fmt: skip

    def attend(self, layer: AttentionLayer, q: Tensor, k: Tensor, v: Tensor | int, **options: Any) -> Tensor:
        """Stores the nodes' keys and values, `[T, heads, dim]`, and attends. MLA's values are `v` columns of `k`."""
        if isinstance(v, int):
            (keys,) = self.cache.layer(layer.source, [k], layer.cache_type)
            stored, values = (k, None, keys, None), keys[..., :v]
        else:
            keys, values = self.cache.layer(layer.source, [k, v], layer.cache_type)
            stored = k, v, keys, values  # type: ignore[assignment]
        if layer.source == layer.number:
            ops.kv_append.default(*stored, self.block_table, self.append_at, self.cu_nodes)
        return self.attend_to_stored(layer, q, keys, values, **options)

    def attend_to_stored(
        self, layer: AttentionLayer, q: Tensor, keys: Tensor, values: Tensor, attention: Any = None, **options: Any
    ) -> Tensor:
        table, prefix_lens = self.block_table, self.prefix_lens
        if layer.chunk:
            options["windows"] = self.positions % layer.chunk + 1
        elif layer.window and self.ahead is not None:
            options["windows"] = self.ahead + layer.window
        elif self.view:
            table, prefix_lens, options["window"], options["keep_first"] = self.view(layer.number, layer.window)
        elif layer.window:
            options["window"] = layer.window
        attention = attention or (ops._invariant_attention if layer.is_rounded else ops.tree_attention).default
        out, lse = attention(q, keys, values, table, prefix_lens, self.cu_nodes, self.mask, **options)
        if self.watcher:
            self.watcher(Attention(self, layer.number, q, keys, lse, options))
        return out

    def keep(self, path: Tensor | None, lengths: Tensor) -> None:
        """Leaves these paths in the cache and in the states. None stands for each tree's first nodes."""
        if self.mask is not None and path is not None and (caches := self.cache.tensors()):
            ops.kv_compact.default(caches, self.block_table, self.prefix_lens, path, lengths)
        if self.scans:
            self.scans.commit(self.cu_nodes, path, lengths)


def for_each_row(by_sequence: Tensor, width: int) -> Tensor:
    return by_sequence[:, None].expand(-1, width).flatten()

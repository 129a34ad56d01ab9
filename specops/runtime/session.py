"""One model, its cache, and the tokens that each sequence has in it."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from specops._checks import as_list, token_ids, whole_number
from specops._library import MAX_NODES, MAX_POSITIONS
from specops.ops.tree import tree_mask
from specops.runtime.admission import admit, check_wrappers
from specops.runtime.architecture import IMAGE_TYPES
from specops.runtime.cache import Cache
from specops.runtime.draft import Draft, Tree
from specops.runtime.graphs import Graphs
from specops.runtime.plan import Plan, View, Watcher
from specops.runtime.rotary import switch_of
from specops.runtime.routing import Route
from specops.runtime.runner import Pass, Scored
from specops.runtime.transfer import send
from specops.runtime.vision import Images, place_images

PREFILL_ROWS = {"cpu": 512, "cuda": 4096}

Span = tuple[Hashable, int, int]  # a sequence, and a run of its positions


class Session:
    """A model, its paged KV cache, and the tokens that each sequence has in it.

    A sequence's name is any hashable value, and a new name is an empty sequence. A session serves one thread. It runs
    the model as it is at each call, but what is cached stays, so `release` the sequences after a change of weights or
    adapter.

    Args:
        model: A transformers language or vision-language model.
        strict: Checks the model, the plan and the sequences' lengths at each call. A loop that makes a session for each
            batch, and checks its requests' lengths itself, may turn this off. The model's structure must then not
            change meanwhile, and a draft token past its last position is read at that position.

    Attributes:
        tokens: A dict from each sequence's name to the tokens that it has in the cache. Read it, and do not change it.
        device: The model's device.
        architecture: What was found out about the model, such as the size of its `vocabulary`.
    """

    def __init__(self, model: Any, *, strict: bool = True) -> None:
        self.runner, self.strict = admit(model), strict
        self.model, self.device, self.architecture = self.runner.model, self.runner.device, self.runner.architecture
        self.cache = Cache(self.device)
        self.graphs: Graphs | None = None
        self.tokens: dict[Any, list[int]] = {}  # what each sequence has in the cache
        self.images: dict[Any, Any] = {}  # as each sequence was last given them
        self.moved: set[Hashable] = set()  # by `sync`, `commit` or `fork`, since a speculative step last looked
        self._planned: Plan | None = None  # that may still be run
        self._scored: Plan | None = None  # that may still be committed

    def use_graphs(self, graphs: Graphs, lengths: Sequence[int], longest: int) -> None:
        """For a session that is not strict, before sequences are added: the likely lengths of all, and the most.

        The first call must find it empty, and gives it the graphs' cache.
        """
        if self.graphs is None:
            self.graphs, self.cache = graphs, graphs.start(self.runner, lengths)
        graphs.expect(self.runner, len(lengths), longest)

    def sync(
        self,
        texts: Mapping[Any, Sequence[int]],
        *,
        images: Mapping[Any, Any] | None = None,
        **options: Any,
    ) -> Scored:
        """Makes each sequence hold its text, by rolling back to the prefix that they share and reading the rest.

        The last token is always read, even if it was cached. A hybrid model cannot roll back, so it reads the whole
        text unless that only adds to what the sequence holds.

        Args:
            texts: A dict from each sequence's name to its whole text, as one or more token ids.
            images: A dict from a name to the processor's output for that text, or its `[image tokens, H]` features.
                Pass the same object each time, or the text is read anew. By default no text has images.
            **options: `forward`'s options, except for `rows`, `skip`, `route` and `narrow`.

        Returns:
            A `Scored` whose `logits` has a row for each text, and whose `hidden` has one for each token that was read.
        """
        _check_mapping("texts", "token-id lists", texts)
        if options.get("skip") or options.get("route") or (self.strict and options.get("narrow")):
            raise ValueError("skip, route and narrow are for drafting, so what they read cannot be kept: use forward")
        whole, kept, placed, given = {}, {}, {}, images or {}
        switches = [*map(switch_of, self.runner.switching)]
        for sequence, text in texts.items():
            name, cached, own = f"texts[{sequence!r}]", self.tokens.get(sequence, []), given.get(sequence)
            tokens = text if type(text) is list else [*as_list(name, "token ids", text)]
            self._check_length(sequence, whole_number(f"the length of {name}", len(tokens), 1, MAX_POSITIONS))
            is_stale = own is not self.images.get(sequence) or any(
                (len(cached) > at) != (len(tokens) > at) for at in switches
            )
            kept[sequence] = shared = 0 if is_stale else min(shared_length(cached, tokens), len(tokens) - 1)
            whole[sequence] = tokens[:shared] + token_ids(name, tokens[shared:], self.architecture.vocabulary, shared)
            if own is not None:
                placed[sequence] = (
                    own if isinstance(own, Images) else place_images(self.runner, sequence, whole[sequence], own)
                )
        for sequence in whole:
            self.rollback(sequence, kept[sequence])
            self.images[sequence] = given.get(sequence)
        self.moved.update(whole)
        passes = []
        for spans in self._chunks(whole, placed):
            plan = self._plan_prefill(spans, whole, placed)
            ends = (end == len(whole[sequence]) for sequence, _, end in spans)
            last = [row - 1 for row in itertools.compress(plan.bounds[1:], ends)]
            passes.append(self.forward(plan, rows=last, **options)[:2])
            plan.keep(None, plan.cu_nodes.diff())
            self.record({sequence: whole[sequence][start:end] for sequence, start, end in spans})
        logits, states = zip(*passes, strict=True)
        return Scored(torch.cat(logits), None if states[0] is None else torch.cat(states), plan)

    def plan(self, trees: Mapping[Any, Draft]) -> Plan:
        """Gives the trees their places in the cache, and makes the tensors of their pass beforehand.

        A CUDA graph needs this. Otherwise `forward` does it itself.

        Args:
            trees: A dict from each sequence's name to a `Draft` of one or more tokens.

        Returns:
            A plan that `forward` takes in the place of the trees, until the session plans again or changes.
        """
        _check_mapping("trees", "specops.Draft objects", trees)
        checked = {}
        for sequence, tree in trees.items():
            if not isinstance(tree, Draft):
                raise TypeError(f"trees[{sequence!r}] must be a specops.Draft, got {type(tree).__name__}")
            tokens = token_ids("Draft.tokens", tree.tokens, self.architecture.vocabulary)
            whole_number(
                "the length of Draft.tokens", len(tokens), 1, MAX_POSITIONS if tree.parents is None else MAX_NODES
            )
            checked[sequence] = tokens, tree.checked_parents()
        return self.plan_checked(checked)

    def plan_checked(self, trees: dict[Any, Tree]) -> Plan:
        self._planned = self._scored = None
        prefixes = [len(self.tokens.get(sequence, ())) for sequence in trees]
        last = self.runner.positions - (not self.strict)
        plan = Plan.of(self.cache, trees, prefixes, last, self.architecture.is_recurrent)
        for sequence, (first, end) in zip(trees, itertools.pairwise(plan.bounds), strict=True) if self.strict else ():
            self._check_length(sequence, int(plan.positions[first:end].max()) + 1)
        self._planned = plan
        return plan

    def forward(
        self,
        trees: Mapping[Any, Draft] | Plan,
        *,
        rows: Sequence[int] | Tensor | None = None,
        hidden: Sequence[int] = (),
        head: bool = True,
        watcher: Watcher | None = None,
        skip: Collection[tuple[int, str]] = (),
        route: Route | None = None,
        narrow: Callable[[Plan], Callable[[int, int], View]] | None = None,
        isolate: bool = False,
        replay: bool = False,
    ) -> Scored:
        """Scores a tree after each sequence's text, in one pass. The sequences stay as they are until `commit`.

        A pass with `skip`, `route` or `narrow` is for drafting, and cannot be committed.

        Args:
            trees: A dict from each sequence's name to a `Draft` of one or more tokens, in which a parent of -1 follows
                the sequence's last token. It may also be the result of `plan`.
            rows: `[N]`, a list or a tensor of the indices of the only nodes that need logits, counted through all the
                trees. By default all get them.
            hidden: Indices into transformers' `hidden_states`, whose states are returned too. By default none are.
            head: If False, the pass stops before the LM head, and `logits` holds the head's input, for `lm_head_topk`.
                It cannot then go with `hidden`.
            watcher: Is called after each attention layer with a record of what `attention_mass` needs. That has the
                pass's `plan` (with its `block_table`, `prefix_lens`, `cu_nodes` and `mask`), the `layer`'s index, its
                queries `q` `[T, Hq, D]`, its paged cache of `keys`, its log-sum-exp `lse` `[T, Hq]`, and the keyword
                `options` that attention was called with.
            skip: Pairs such as `(3, "attention")` and `(3, "mlp")`, the halves of layers that are left out.
            route: Changes how the layers are joined. `route(index, x, run)` takes the place of each layer: it gets the
                `[T, H]` residual stream, and returns the next. `run(x)` is the layer itself, and `run(x, "attention")`
                or `run(x, "mlp")` only that half, each with its residual added. `run` may be called any number of
                times. The layers are then not fused. It cannot go with `skip` or `hidden`, or with a hybrid model.
                Where the halves are parallel, as in GPT-NeoX, one after the other is not the whole layer.
            narrow: Makes attention read fewer keys. It gets the plan, and returns a function
                `(layer, window) -> (block_table, prefix_lens, window, keep_first)` that says what each layer attends
                to, given that layer's own sliding window.
            isolate: Keeps a NaN in its own node, where it could otherwise spoil the whole tree. It is slower.
            replay: Lets a session that has CUDA graphs, as a `Decoder`'s does, replay the pass. A pass with `skip`,
                `route`, `narrow` or `isolate` is never replayed.

        Returns:
            A `Scored` whose `logits` has a row for each node, tree by tree, or for each of `rows`.
        """
        self.runner = runner = admit(self.runner) if self.strict else self.runner
        if (runner.architecture.layers, runner.device) != (self.architecture.layers, self.device):
            raise RuntimeError("the model's attention layers or its device have changed: start a new Session")
        plan = trees if isinstance(trees, Plan) else self.plan(trees)
        if self.strict and not (self._planned and plan.block_table is self._planned.block_table):
            raise RuntimeError("this plan is out of date: the session has planned again, or has changed")
        if watcher or narrow:
            plan = dataclasses.replace(plan, watcher=watcher, view=narrow(plan) if narrow else None)
        if hidden and not head:
            raise ValueError("hidden needs the whole model to run, so it cannot go with head=False")
        if route and (skip or hidden):
            raise ValueError("route sees every layer's input and may skip any, so it cannot go with skip or hidden")
        layers = [whole_number("each hidden layer", layer, -runner.depth - 1, runner.depth) for layer in hidden]
        kept = None if rows is None else self._rows(rows, len(plan.tokens))
        self._scored = None
        check_wrappers(runner, len(plan.tokens))
        is_draft = skip or route or narrow
        graphs = self.graphs if replay and not (is_draft or isolate) else None
        scored = graphs.replay(runner, plan, kept, layers, head) if graphs else None
        scored = scored or Pass(runner, plan, skip, isolate, route).run(kept, layers, head)
        self._scored = None if is_draft else plan
        return scored

    def commit(self, scored: Scored, path: Tensor | Sequence[Sequence[int]], lengths: Any = None) -> None:
        """Appends a path of each tree that was just scored to its sequence.

        It must come right after its `forward`, and only once.

        Args:
            scored: The result of that `forward`.
            path: `[B, max_len]` from `verify`, or a list of nodes for each tree. A path starts at a node whose parent
                is -1, and goes on from parent to child. An empty one appends nothing.
            lengths: `[B]` from `verify`, how many nodes of each path count. By default all do.
        """
        plan, paths = scored.plan, [*as_list("path", "lists of nodes", path)]
        if plan is not self._scored:
            raise RuntimeError("only the session's latest forward can be committed, once, and before any other change")
        if lengths is not None:
            paths = [
                nodes[:length] for nodes, length in zip(paths, as_list("lengths", "numbers", lengths), strict=True)
            ]
        if len(paths) != len(plan.sequences):
            raise ValueError(f"path must have a row for each of the {len(plan.sequences)} trees, got {len(paths)}")
        tokens, parents, kept = plan.tokens.tolist(), plan.parents.tolist(), {}
        for sequence, (first, end), nodes in zip(plan.sequences, itertools.pairwise(plan.bounds), paths, strict=True):
            nodes = [whole_number("each node of a path", node, 0, end - first - 1) for node in nodes]
            if [parents[first + node] for node in nodes] != [-1, *nodes][: len(nodes)]:
                raise ValueError(f"the path of {sequence!r} must lead from a root to a child at each step, got {nodes}")
            kept[sequence] = [tokens[first + node] for node in nodes]
        width = max(1, *map(len, paths))
        padded = self.tensor([[*nodes, *[-1] * (width - len(nodes))] for nodes in paths])
        plan.keep(padded, self.tensor([*map(len, paths)]))
        self.record(kept)
        self.moved.update(kept)

    def record(self, kept: Mapping[Any, Sequence[int]]) -> None:
        """The host's half of a commit, whose other half is `Plan.keep`."""
        self._planned = self._scored = None
        for sequence, tokens in kept.items():
            self.tokens.setdefault(sequence, []).extend(tokens)

    def rollback(self, sequence: Hashable, length: int) -> None:
        """Shortens a sequence.

        A recurrent state cannot be rolled back, so shortening a hybrid model's sequence empties it, and `sync` then
        reads the whole text. To return to a point cheaply, `fork` there.

        Args:
            sequence: The sequence's name.
            length: How many of its first tokens to keep. A sequence that has no more than that stays as it is.
        """
        tokens = self.tokens.setdefault(sequence, [])
        self._planned = self._scored = None
        if whole_number("length", length, 0, 2**63) < len(tokens):
            del tokens[0 if self.architecture.is_recurrent else length :]

    def fork(self, sequence: Hashable, into: Hashable) -> None:
        """Copies a sequence. The two share their pages until one writes to them, so only a recurrent state is copied.

        Args:
            sequence: The name of a sequence in this session.
            into: The copy's name. A sequence that has that name is replaced.
        """
        if sequence not in self.tokens or into == sequence:
            raise ValueError(f"fork needs a sequence of this session and another name, got {sequence!r} and {into!r}")
        self.cache.fork(sequence, into, len(self.tokens[sequence]))
        self.tokens[into], self.images[into] = self.tokens[sequence].copy(), self.images.get(sequence)
        self.moved.add(into)
        self._planned = self._scored = None

    def release(self, sequence: Hashable) -> None:
        """Forgets a sequence, and frees its pages and its recurrent state for others.

        Args:
            sequence: The sequence's name.
        """
        self.cache.release(sequence)
        self.tokens.pop(sequence, None)
        self.images.pop(sequence, None)
        self.moved.discard(sequence)
        self._planned = self._scored = None

    def tensor(self, values: Sequence[Any]) -> Tensor:
        return send(values, self.device)

    def _rows(self, rows: Sequence[int] | Tensor, count: int) -> Tensor:
        if not isinstance(rows, Tensor):
            return self.tensor(
                [whole_number("each row", row, -count, count - 1) for row in as_list("rows", "nodes", rows)]
            )
        if rows.dim() != 1 or rows.dtype not in (torch.int32, torch.int64):  # to read its values would wait for a GPU
            raise TypeError(f"rows must be a vector of int32 or int64 nodes, got {rows.dtype} {[*rows.shape]}")
        return rows.to(self.device).long()

    def _check_length(self, sequence: Hashable, length: int) -> None:
        if self.strict and length > self.runner.positions:
            raise ValueError(f"the sequence {sequence!r} would pass the model's {self.runner.positions} positions")

    def _two_way(self, images: Images | None) -> set[int]:
        """The places of the image tokens that also attend to the later ones of their image."""
        return set(images.places.tolist()) if images and IMAGE_TYPES[self.runner.inner.config.model_type] else set()

    def _chunks(self, texts: dict[Any, list[int]], images: dict[Any, Any]) -> Iterator[list[Span]]:
        spans: list[Span] = []
        room = most = PREFILL_ROWS[self.device.type]
        for sequence, text in texts.items():
            start, two_way = len(self.tokens[sequence]), self._two_way(images.get(sequence))
            while start < len(text):
                end = min(start + max(room // 2 if two_way else room, 1), len(text))
                while {end - 1, end} <= two_way:  # an image is read in one pass
                    end += 1
                spans.append((sequence, start, end))
                room, start = room - (end - start), end
                if room <= 0 or end < len(text):
                    yield spans
                    spans, room = [], most
        if spans:
            yield spans

    def _plan_prefill(self, spans: list[Span], texts: dict[Any, list[int]], images: dict[Any, Any]) -> Plan:
        plan = self.plan({sequence: Draft(texts[sequence][start:end]) for sequence, start, end in spans})
        more: dict[str, Any] = {}
        if self.runner.switching:
            more["text_lengths"] = self.tensor([len(texts[each]) for each, *span in spans for _ in range(*span)])
        firsts = zip(spans, plan.bounds, strict=False)
        if seen := [images[each].within(*span, row) for (each, *span), row in firsts if images.get(each)]:
            more["images"] = Images(*map(torch.cat, zip(*seen, strict=True)))
        if two_way := self._two_way(more.get("images")):
            ahead = [0] * plan.bounds[-1]
            for row in sorted(two_way, reverse=True):
                ahead[row] = ahead[row + 1] + 1 if row + 1 in two_way and row + 1 not in plan.bounds else 0
            more["ahead"] = self.tensor(ahead)
            causal, _ = tree_mask(plan.parents, plan.cu_nodes, max(end - start for _, start, end in spans))
            more["mask"] = causal[torch.arange(len(ahead), device=self.device) + more["ahead"]]
        return dataclasses.replace(plan, **more)


def shared_length(one: list[int], other: list[int]) -> int:
    """How many tokens two texts start with alike. They usually part near their ends."""
    length, step = min(len(one), len(other)), 1
    while one[:length] != other[:length]:
        length, step = max(length - step, 0), 2 * step
    while length < min(len(one), len(other)) and one[length] == other[length]:
        length += 1
    return length


def _check_mapping(name: str, what: str, value: Any) -> None:
    if not isinstance(value, Mapping) or not value:
        raise TypeError(f"{name} must be a dict from one or more sequences' names to {what}, got {value!r:.80}")

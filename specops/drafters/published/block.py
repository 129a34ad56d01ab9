"""Drafters that score all depths at once. `block_tree` makes trees of each depth's best tokens."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from specops._checks import whole_number
from specops._library import MAX_POSITIONS, ops
from specops.drafters.head import MAX_CHILDREN
from specops.drafters.published.base import PublishedDrafter
from specops.drafters.published.block_formats import normalise, reaches
from specops.drafters.published.block_network import BlockNetwork
from specops.drafters.published.checkpoint import Checkpoint
from specops.drafters.published.layer import linear
from specops.drafters.published.vocabulary import ReducedHead, draft_tokens
from specops.drafters.shapes import Grown
from specops.ops.candidates import block_tree
from specops.ops.lm_head import lm_head_topk
from specops.runtime.architecture import AttentionLayer
from specops.runtime.plan import Plan, for_each_row
from specops.runtime.request import Request, filters
from specops.runtime.sampler import token_bits
from specops.runtime.transfer import send

TOP_K = {"dflash": 16, "dflash2": 16, "dspark": MAX_CHILDREN}  # DSpark's authors rank the whole vocabulary
MAX_RANK = 4096  # as in csrc/candidates
BARRED = -8192.0  # a Markov bias that rules a token out, in any float type


class BlockDrafter(PublishedDrafter):
    @abc.abstractmethod
    def best_tokens(
        self, requests: Sequence[Request], depth: int, keys: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Each depth's tokens and log-probabilities, `[B, depth, K]`, and `block_tree`'s options for neighbours.

        `keys` are `lm_head_topk`'s options for those `B * depth` rows.
        """

    def candidates(self, requests: Sequence[Request], depth: int, nodes: int) -> Grown:
        given = filters(requests, self.device)
        keys = {name: given[name] for name in ("temperature", "seeds", "positions") if given}
        is_drawn = self.tree == "sampled" and bool(keys)
        by_row = {name: for_each_row(keys[name], depth) for name in (["temperature"] if is_drawn else keys)}
        if "positions" in by_row:  # fixed drafts are the best under the noise that the target will meet there
            by_row["positions"] = (keys["positions"][:, None] + torch.arange(depth, device=self.device)).flatten()
        best, logprobs, neighbours = self.best_tokens(requests, depth, by_row)
        roots = send([request.tokens[-1] for request in requests], self.device)
        options: dict[str, Any] = {"max_children": int(self.tree == "chain"), **neighbours, **keys}
        options["drawn"] = "without_replacement" if is_drawn else "fixed"
        tokens, parents, _, scores, ids, weights = block_tree(roots, best, logprobs, nodes, packed=False, **options)
        shape = len(requests), nodes
        tokens[::nodes].zero_()  # the roots, as `Grown` has them
        distributions = (ids.unflatten(0, shape), weights.unflatten(0, shape)) if is_drawn else None
        return Grown(scores.view(shape), tokens.view(shape), parents.view(shape), distributions)


class DFlashDrafter(BlockDrafter):
    """DFlash, DFlash 2 or DSpark, by `kind`.

    Args:
        top_k: the candidates at each depth, by their own logits. A score between neighbours then ranks these.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        kind: str,
        *,
        tree: str = "best",
        nodes: int | None = None,
        vocab: Sequence[int] | Tensor | None = None,
        top_k: int | None = None,
    ) -> None:
        super().__init__(checkpoint, tree=tree, nodes=nodes)
        normalise(checkpoint, kind)
        self.observed_layers = checkpoint.setting("aux_hidden_state_layer_ids")
        self.network = BlockNetwork(checkpoint)
        block, vocabulary = self.network.block_size, checkpoint.target.architecture.vocabulary
        has_markov_head = kind == "dspark" and checkpoint.number("markov_rank", 0, MAX_RANK)
        self.neighbours = _markov_head(checkpoint, vocabulary) if has_markov_head else {}
        self.head = ReducedHead(checkpoint, vocab, kept=_unbarred(**self.neighbours) if has_markov_head else None)
        self.first_row = 0 if checkpoint.setting("sample_from_anchor", False) else 1  # that predicts the next token
        self.depth = block - self.first_row
        self.masks = [checkpoint.number("mask_token_id", 0, vocabulary - 1)] * (block - 1)
        self.sees_block = token_bits(torch.arange(block), block).to(self.device)
        self.reaches = [
            (reach.is_causal, torch.tensor(reach.windows, device=self.device) if reach.windows else None)
            for reach in reaches(checkpoint, block)
        ]
        self.reach = max(MAX_POSITIONS if windows is None else int(windows.max()) for _, windows in self.reaches)
        self.multiplier = checkpoint.real("output_multiplier", 1) * checkpoint.real("logit_scale", 1)
        self.softcap = checkpoint.real("final_logit_softcapping", 0)
        top_k = checkpoint.number("selector_top_k", most=MAX_CHILDREN, default=TOP_K[kind]) if top_k is None else top_k
        self.top_k = min(whole_number("top_k", top_k, 1, MAX_CHILDREN), self.head.most)
        self.gate_projection: Tensor | None = None
        if kind == "dflash2":
            self._load_selector(checkpoint, vocabulary)
        checkpoint.check_all_used("t2d", "confidence_head.", "verifier_", "mask_embedding")

    def _load_selector(self, checkpoint: Checkpoint, vocabulary: int) -> None:
        rank, size = checkpoint.number("selector_rank", most=MAX_RANK), checkpoint.layer_config.hidden_size
        for name in ("predecessor", "successor"):
            self.neighbours[f"{name}s"] = checkpoint.tensor(f"candidate_selector.{name}_codebook", vocabulary, rank)
        self.gate_projection = checkpoint.matrix("candidate_selector.hidden_projection.weight", rank, size)

    def hidden_states(self, requests: Sequence[Request]) -> Tensor:
        """`[B, block, H]`. The block's keys lie past the text's, where the next call overwrites them."""
        self.passes.run(self._store_context, *self.take_unread(requests))
        chain = [*range(-1, len(self.masks))]
        blocks = {request.index: ([request.tokens[-1], *self.masks], chain) for request in requests}
        plan = Plan.of(self.passes.cache, blocks, [len(request.tokens) - 1 for request in requests], MAX_POSITIONS)
        return self.passes.run(self._read_blocks, plan).view(len(requests), len(chain), -1)

    def _store_context(self, plan: Plan, states: Tensor) -> None:
        for index, rows in enumerate(self.network.context(states, plan.positions)):
            caches = plan.cache.layer(index, rows)
            ops.kv_append.default(*rows, *caches, plan.block_table, plan.append_at, plan.cu_nodes)

    def _read_blocks(self, plan: Plan) -> Tensor:
        def attend(index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            is_causal, windows = self.reaches[index]
            own = plan if is_causal else dataclasses.replace(plan, mask=self.sees_block.expand(len(q), -1))
            options = {} if windows is None else {"windows": windows.repeat(len(q) // len(windows) + 1)[: len(q)]}
            return own.attend(AttentionLayer("", index, index, 0, 0), q, k, v, **options)

        return self.network.block(plan.tokens, plan.positions, attend)

    def best_tokens(
        self, requests: Sequence[Request], depth: int, keys: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        hidden = self.hidden_states(requests)[:, self.first_row : self.first_row + depth].flatten(0, 1)
        scaled, shape = hidden if self.multiplier == 1 else hidden * self.multiplier, (len(requests), depth, -1)
        tokens, logprobs, lse = lm_head_topk(scaled, self.head.weight, self.top_k, **self.head.options, **keys)
        if self.softcap:  # the best tokens keep their order and their total probability
            cap = (
                self.softcap / keys["temperature"].where(keys["temperature"] > 0, 1)[:, None] if keys else self.softcap
            )
            logprobs = (cap * ((logprobs + lse[:, None]) / cap).tanh()).log_softmax(1) + logprobs.logsumexp(1, True)
        gates = {} if self.gate_projection is None else {"gates": linear(hidden, self.gate_projection).view(shape)}
        return tokens.view(shape), logprobs.view(shape), self.neighbours | gates


def _markov_head(checkpoint: Checkpoint, vocabulary: int) -> dict[str, Tensor]:
    if (kind := checkpoint.setting("markov_head_type", "vanilla")) != "vanilla":
        raise checkpoint.refusal(f"its markov_head_type is {kind!r}, and only 'vanilla' is computed")
    rank, tokens = checkpoint.number("markov_rank"), draft_tokens(checkpoint)
    successors = checkpoint.tensor("markov_head.markov_w2.weight", vocabulary if tokens is None else len(tokens), rank)
    if tokens is not None:
        successors = successors.new_zeros(vocabulary, rank).index_put_((tokens,), successors)
    predecessors = checkpoint.tensor("markov_head.markov_w1.weight", vocabulary, rank)
    return {"predecessors": predecessors, "successors": successors}


def _unbarred(predecessors: Tensor, successors: Tensor) -> Tensor | None:
    """`specops train` bars rare tokens after every token, by a constant last column. The head need not score those."""
    is_kept = successors[:, -1] > BARRED
    return is_kept.nonzero()[:, 0] if (predecessors[:, -1] == 1).all() and is_kept.any() and not is_kept.all() else None

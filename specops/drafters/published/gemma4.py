"""Gemma 4's assistant: a narrow model, run by transformers, whose queries read the target's own keys and values."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from specops.drafters.head import MAX_CHILDREN
from specops.drafters.published.checkpoint import Checkpoint
from specops.drafters.published.layer import linear, look_up
from specops.drafters.published.serial import SerialDrafter, attention_layers
from specops.drafters.published.vocabulary import ReducedHead, embeddings_of
from specops.ops.lm_head import lm_head_topk
from specops.runtime.architecture import Architecture, AttentionLayer
from specops.runtime.cache import Cache
from specops.runtime.draft import owners_of
from specops.runtime.plan import Plan
from specops.runtime.runner import Pass, Runner
from specops.runtime.session import Session

KINDS = ("full_attention", "sliding_attention")


class Gemma4Assistant(SerialDrafter):
    observed_layers, uses_session, reach = (-1,), True, 1

    def __init__(self, checkpoint: Checkpoint, *, vocab: Sequence[int] | Tensor | None = None, **options: Any) -> None:
        super().__init__(checkpoint, **options)
        outer, target = checkpoint.layer_config, checkpoint.target
        checkpoint.layer_config = config = outer.get_text_config()
        checkpoint.check_target(hidden_size=outer.backbone_hidden_size, vocab_size=config.vocab_size)
        size, target_size = config.hidden_size, outer.backbone_hidden_size
        self.runner = Runner(_load_body(checkpoint), Architecture(tuple(_shared_layers(checkpoint))))
        self.project_in = checkpoint.matrix("pre_projection.weight", size, 2 * target_size)
        self.project_out = checkpoint.matrix("post_projection.weight", target_size, size)
        scaled = next(each for each in target.inner.get_input_embeddings().modules() if hasattr(each, "embed_scale"))
        self.embeddings, self.scale = embeddings_of(checkpoint), float(scaled.embed_scale)  # under any adapter
        key = "lm_head.weight" if "lm_head.weight" in checkpoint else "model.embed_tokens.weight"
        self.head = (ClusteredHead if outer.use_ordered_embeddings else ReducedHead)(checkpoint, vocab, key)
        self._target_layers = target.architecture.layers
        checkpoint.check_all_used("model.embed_tokens.")

    def attach(self, session: Session) -> None:
        super().attach(session)
        if [each[1:-1] for each in session.architecture.layers] != [each[1:-1] for each in self._target_layers]:
            raise ValueError(f"the drafter {self.name} was loaded for a target with other attention layers")
        self._cache = session.cache

    @property
    def cache(self) -> Cache:
        return self._cache

    def step(self, plan: Plan, before: Tensor) -> tuple[Tensor, Tensor]:
        # Each row stands at its root's position, and sees the prefix and the first slot: all that the target has read.
        rows = torch.arange(len(before), device=self.device)
        positions = plan.prefix_lens[owners_of(rows, plan.cu_nodes)] + 1
        first_slot = torch.ones_like(rows, dtype=torch.int32)[:, None]
        active = Pass(self.runner, dataclasses.replace(plan, positions=positions, mask=first_slot))
        x = linear(torch.cat([look_up(self.embeddings, plan.tokens) * self.scale, before], 1), self.project_in)
        unread = x[None, None]  # stands for the keys and the values, which attention takes from the cache
        with active.running():
            (output,) = self.runner.model(
                inputs_embeds=x[None], position_ids=positions[None], attention_mask=dict.fromkeys(KINDS),
                shared_kv_states=dict.fromkeys(KINDS, (unread, unread)), use_cache=False, return_dict=True,
            ).last_hidden_state  # fmt: skip
        return output, linear(output, self.project_out)


class ClusteredHead(ReducedHead):
    """Each row scores only the tokens of its likeliest clusters."""

    def __init__(self, checkpoint: Checkpoint, vocab: Sequence[int] | Tensor | None, key: str) -> None:
        if vocab is not None:
            raise ValueError(f"{checkpoint.name} chooses the tokens that it scores, and takes no vocab")
        super().__init__(checkpoint, None, key)
        config, count = checkpoint.layer_config, checkpoint.number("num_centroids", default=2048)
        self.chosen = checkpoint.number("centroid_intermediate_top_k", 1, min(count, MAX_CHILDREN), default=32)
        self.centroids = checkpoint.tensor("masked_embedding.centroids.weight", count, config.hidden_size)
        order = checkpoint.tensor("masked_embedding.token_ordering", config.vocab_size)
        if len(order) % count or not torch.equal(order.sort().values, torch.arange(len(order), device=order.device)):
            raise checkpoint.refusal(f"its token_ordering must share all tokens equally among {count} clusters")
        self.members = order.long().view(count, -1)
        self.most = min(self.most, self.members[: self.chosen].numel())

    def _top(self, hidden: Tensor, k: int, **extras: Tensor) -> tuple[Tensor, Tensor]:
        self.options["rows"] = self.members[lm_head_topk(hidden, self.centroids, self.chosen)[0]].flatten(1)
        return super()._top(hidden, k, **extras)


def _load_body(checkpoint: Checkpoint) -> Any:
    from transformers import AutoModel

    with torch.device("meta"):
        body = AutoModel.from_config(checkpoint.layer_config)
    body.embed_tokens, body.rotary_emb = None, type(body.rotary_emb)(body.config).to(checkpoint.target.device)
    tensors = {key: checkpoint.tensor(f"model.{key}", *like.shape) for key, like in body.state_dict().items()}
    body.load_state_dict(tensors, assign=True)
    return body.eval()


def _shared_layers(checkpoint: Checkpoint) -> list[AttentionLayer]:
    """Each of its layers reads the target's last of the same kind."""
    config, target, layers = checkpoint.layer_config, checkpoint.target, []
    if not target.inner.config.model_type.startswith(("gemma4", "gemma3n")):
        raise checkpoint.refusal(f"it is for a Gemma 4, and the target is a {target.inner.config.model_type}")
    last = {bool(layer.window): layer for layer in target.architecture.layers}
    for own in attention_layers(config, [f"layers.{index}.self_attn" for index in range(config.num_hidden_layers)]):
        theirs, head_dim = last.get(bool(own.window)), config.per_layer_config[own.number].head_dim
        if theirs is None or target.modules[theirs.module].head_dim != head_dim:
            raise checkpoint.refusal(f"the target has no layer like its layer {own.number}, with heads of {head_dim}")
        # Under a number that is not its source's, it stores nothing. Its window counts from just past the last key.
        layers.append(own._replace(number=-1, source=theirs.source, window=own.window + bool(own.window)))
    return layers

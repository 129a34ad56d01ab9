"""A drafter's embeddings and LM head: its own, or else its target's."""

from collections.abc import Sequence
from types import SimpleNamespace

import torch
from torch import Tensor

from specops._checks import token_ids
from specops.drafters.head import Head
from specops.drafters.published.checkpoint import Checkpoint


def embeddings_of(checkpoint: Checkpoint, key: str = "embed_tokens.weight") -> Tensor:
    """The plain table, for `look_up`: without any scale that the target's module applies."""
    borrowed = checkpoint.target.inner.get_input_embeddings().weight.detach()
    return checkpoint.tensor(key, len(borrowed), None) if key in checkpoint else borrowed


class ReducedHead(Head):
    """Row `i` stands for the target's token `i + d2t[i]`. The drafter reads the target's tokens, not rows.

    Args:
        vocab: the only tokens to score.
    """

    def __init__(
        self, checkpoint: Checkpoint, vocab: Sequence[int] | Tensor | None = None, key: str = "lm_head.weight"
    ) -> None:
        target, tokens, rows = checkpoint.target, None, None
        size = target.architecture.vocabulary
        if (offsets := checkpoint.optional("d2t", None)) is not None:
            tokens = offsets + torch.arange(len(offsets), device=target.device)
            if tokens.is_floating_point() or not len(tokens) or tokens.min() < 0 or tokens.max() >= size:
                raise checkpoint.refusal(f"its d2t must lead to tokens of the target, which has {size}")
        if key in checkpoint or tokens is not None:
            count = size if tokens is None else len(tokens)
            weight, bias = checkpoint.matrix(key, count, checkpoint.layer_config.hidden_size), None
        else:
            weight, bias = checkpoint.rounded(target.head.weight.detach()), target.head.bias
        if vocab is not None:
            own = torch.arange(len(weight), device=target.device) if tokens is None else tokens
            rows = torch.isin(own, own.new_tensor(token_ids("vocab", vocab, size))).nonzero()[:, 0]
            if not len(rows):
                raise ValueError(f"{checkpoint.name} can propose none of the tokens in vocab")
        super().__init__(SimpleNamespace(weight=weight, bias=bias), rows, tokens, {})

    def to_read(self, tokens: Tensor) -> Tensor:
        return tokens.clamp(min=0)

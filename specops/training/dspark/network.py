"""DSpark's network, in coordinates in which it learns fast. `published` multiplies them out to the usual weights."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear, pad, scaled_dot_product_attention, silu

from specops.drafters.published.block import BARRED
from specops.training.dspark.answers import SPAN, WINDOW, Spans

HEAD_DIM, MARKOV_RANK, EPSILON = 64, 256, 1e-6
ROTARY_BASE = 1000.0  # so that most pairs turn within the window
MLP_RATIO = 2
MOST_STRIDE = 4  # between the roots whose deepest rows are trained
NEAR_PAIRS, NEAR_BIAS, NEAR_GAIN = 6, 2.5, 1.4  # with these in q and k, a head attends mostly to the position before
HEAD_GAIN, MLP_GAIN, TABLE_GAIN = 2.5, 2.0, 10.0  # what they multiply learns that much faster
LAST_NORM_GAIN = 0.6


class Rows(NamedTuple):
    """The rows of blocks that a span trains. A row sees only the earlier ones of its block, so it may be cut."""

    roots: Tensor  # [R], from 0 to SPAN - 1
    depths: Tensor  # [R]

    @staticmethod
    def thinned(block_size: int, shift: int, device: torch.device) -> "Rows":
        """Every root's first row, half of the second rows and a quarter of the others, as drafts reach those less."""
        pairs = itertools.product(range(SPAN), range(block_size))
        kept = [(root, depth) for root, depth in pairs if (root + shift) % min(2**depth, MOST_STRIDE) == 0]
        return Rows(*torch.tensor(kept, device=device).T)

    def seen(self) -> Tensor:
        """`[R, WINDOW + SPAN + R]`: which of the context and of the rows each row attends to."""
        behind = self.roots[:, None] + WINDOW - torch.arange(WINDOW + SPAN, device=self.roots.device)
        in_block = (self.roots[:, None] == self.roots) & (self.depths[:, None] >= self.depths)
        return torch.cat([(behind > 0) & (behind <= WINDOW), in_block], 1)


class Norm(nn.Module):
    def __init__(self, size: int, gain: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((size,), gain))

    def forward(self, x: Tensor) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True).float() + EPSILON).rsqrt().to(x.dtype) * self.weight.to(x.dtype)


def _linear(inputs: int, outputs: int, gain: float = 0.5, bias: bool = False) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.normal_(layer.weight, std=gain * inputs**-0.5)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def _turned(x: Tensor, positions: Tensor) -> Tensor:
    """Rotates `[..., positions, heads, HEAD_DIM]`."""
    angles = positions[:, None, None] * ROTARY_BASE ** -(torch.arange(0, HEAD_DIM, 2, device=x.device) / HEAD_DIM)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.addcmul(x * torch.cat([cos, cos], -1), x.roll(HEAD_DIM // 2, -1), torch.cat([-sin, sin], -1))


class Attention(nn.Module):
    """Most heads start out copying the position before, which a short run is slow to discover."""

    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        width = heads * HEAD_DIM
        self.q_proj, self.k_proj, self.v_proj = (_linear(size, width, bias=True) for _ in range(3))
        self.o_proj = _linear(width, size, bias=True)
        self.q_norm, self.k_norm = Norm(HEAD_DIM, NEAR_GAIN), Norm(HEAD_DIM, NEAR_GAIN)
        near = torch.zeros(1, heads, HEAD_DIM)
        near[:, heads // 4 :, :NEAR_PAIRS] = NEAR_BIAS
        with torch.no_grad():
            self.q_proj.bias[:], self.k_proj.bias[:] = near.flatten(), _turned(near, torch.ones(1)).flatten()
            nn.init.eye_(self.v_proj.weight)
            nn.init.eye_(self.o_proj.weight)

    def forward(self, x: Tensor, context: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        both = torch.cat([context, x.to(context.dtype)], 1)
        q, k, v = (each.unflatten(2, (-1, HEAD_DIM)) for each in (self.q_proj(x), self.k_proj(both), self.v_proj(both)))
        q, k = _turned(self.q_norm(q), positions[context.shape[1] :]), _turned(self.k_norm(k), positions)
        attended = scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask)
        return self.o_proj(attended.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = Norm(size), Attention(size, heads)
        self.post_attention_layernorm = Norm(size)
        inner = MLP_RATIO * size
        shapes = {"gate_proj": (size, inner), "up_proj": (size, inner), "down_proj": (inner, size)}
        self.mlp = nn.ModuleDict({name: _linear(*shape) for name, shape in shapes.items()})

    def forward(self, x: Tensor, context: Tensor, positions: Tensor, mask: Tensor, whitening: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context, positions, mask)
        normed = self.post_attention_layernorm(x)
        inner = silu(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed)
        return x + linear(self.mlp["down_proj"](inner), whitening)


class Network(nn.Module):
    """Embeddings and the target's states are scaled to size 1. The head is the target's, as SGLang takes no other.

    Args:
        embeddings, head: the target's table and its last layer. Neither is trained.
        vocab: the tokens that it scores. `masses` has how common each is.
        state_sizes: the root mean square of each channel of the target's states.
    """

    head: Tensor
    head_bias: Tensor | None
    state_sizes: Tensor
    columns: Tensor
    typical: Tensor
    whitening: Tensor

    def __init__(
        self, embeddings: Tensor, head: Any, vocab: Tensor, masses: Tensor, state_sizes: Tensor, layers: int
    ) -> None:
        super().__init__()
        size, shares = embeddings.shape[1], (masses.sqrt() / masses.sqrt().sum()).float()
        common = embeddings[vocab].float().cpu()
        self.embeddings, self.heads, typical = embeddings, max(size // HEAD_DIM, 1), shares @ common
        self.unit = float((shares @ (common - typical).square()).mean().sqrt()) or 1.0
        # Each token's place in `vocab`, or one past its end.
        columns = torch.full((len(embeddings),), len(vocab)).index_copy(0, vocab, torch.arange(len(vocab)))
        head_bias = None if head.bias is None else head.bias.detach()[vocab].float().cpu()
        head = head.weight.detach()[vocab].float().cpu()
        head = head - shares @ head  # that shifts all logits alike
        self.head_scale = HEAD_GAIN / (float(shares @ head.square().sum(1)) ** 0.5 or 1.0)
        fixed = {"head": self.head_scale * head, "state_sizes": state_sizes, "whitening": _whitening(head, shares)}
        fixed |= {"head_bias": head_bias, "columns": columns, "typical": typical / self.unit}
        for name, tensor in fixed.items():
            self.register_buffer(name, tensor, persistent=False)

        self.fc, self.hidden_norm = _linear(len(state_sizes), size), Norm(size)
        self.layers = nn.ModuleList(Layer(size, self.heads) for _ in range(layers))
        self.norm = Norm(size, LAST_NORM_GAIN)
        rank = min(MARKOV_RANK, size) - 1  # the last column bars the other tokens
        # The Markov head's first factor is a function of the embedding, which serves rare tokens too, plus a table.
        self.markov_in, self.markov_out = _linear(size, rank), _linear(rank, size, gain=0.1)
        self.markov_table = nn.Parameter(torch.zeros(len(vocab) + 1, rank))
        with torch.no_grad():
            self.get_parameter("layers.0.self_attn.o_proj.bias")[:] = -self.typical

    def embed(self, tokens: Tensor) -> Tensor:
        return embedding(tokens, self.embeddings).float() / self.unit

    def markov(self, tokens: Tensor) -> Tensor:
        own = embedding(self.columns[tokens], self.markov_table)
        return self.markov_in(self.embed(tokens) - self.typical) + TABLE_GAIN * own

    def forward(self, spans: Spans, rows: Rows, mask_token: int, has_markov: Tensor) -> Tensor:
        """`[spans, R, vocab]` logits. Those where `has_markov` is false lack the bias from the token before."""
        before = spans.tokens[:, rows.roots + rows.depths]
        context = self.hidden_norm(linear(spans.states, self.fc.weight / self.state_sizes))
        positions = torch.cat([torch.arange(-WINDOW, SPAN, device=before.device), rows.roots + rows.depths])
        mask = rows.seen() & torch.cat([spans.is_text, torch.ones_like(before, dtype=torch.bool)], 1)[:, None, None]
        x = self.embed(before.masked_fill(rows.depths > 0, mask_token)).to(context.dtype)
        for layer in self.layers:
            x = layer(x, context, positions, mask, MLP_GAIN * self.whitening)
        bias = linear(self.markov(before), self.whitening @ self.markov_out.weight) * has_markov[..., None]
        return linear(self.norm(x) + bias, self.head, self.head_bias)

    @torch.no_grad()
    def published(self) -> dict[str, Tensor]:
        """The same function, as the weights of `speculators`' model for the whole vocabulary."""
        weights = {name: each for name, each in self.state_dict().items() if not name.startswith("markov")}
        weights |= {name: MLP_GAIN * self.whitening @ each for name, each in weights.items() if "down_proj" in name}
        weights |= {name: each * self.unit for name, each in weights.items() if "o_proj" in name or "down_proj" in name}
        every_token = torch.arange(len(self.embeddings), device=self.head.device)
        # The other tokens' logits were never trained. A last row of successors, which they all share, bars them.
        successors = pad(self.head @ self.whitening @ self.markov_out.weight, (0, 1, 0, 1))
        successors[-1, -1] = BARRED
        return weights | {
            "norm.weight": self.norm.weight * self.head_scale,
            "fc.weight": self.fc.weight / self.state_sizes,
            "markov_head.markov_w1.weight": pad(
                torch.cat([*map(self.markov, every_token.split(4096))]), (0, 1), value=1
            ),
            "markov_head.markov_w2.weight": successors[self.columns],
        }


def _whitening(head: Tensor, shares: Tensor) -> Tensor:
    """What writes for the head does so through this, so that a few common directions do not swamp the gradient."""
    variances, directions = torch.linalg.eigh(head.T @ (head * shares[:, None]))
    gains = (variances / (variances.mean() + 1e-12) + 0.01) ** -0.25
    return directions * gains @ directions.T

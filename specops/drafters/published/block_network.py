"""The network of DFlash, DFlash 2 and DSpark. Its layers' keys for the text come from the target's hidden states.

A draft is one pass over a block: the text's last token, and mask tokens.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from specops.drafters.published.checkpoint import Checkpoint
from specops.drafters.published.layer import Layer, Rotary, Rotation, linear, look_up, rms_norm
from specops.drafters.published.vocabulary import embeddings_of

MAX_BLOCK = 64  # as the depth in csrc/candidates

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # the layer's index, and q, k and v


class Convolution:
    """DFlash 2's causal filters on a sublayer's input and output. A row's taps depend on its own input."""

    def __init__(self, checkpoint: Checkpoint, prefix: str) -> None:
        size = checkpoint.layer_config.hidden_size
        self.taps, group = checkpoint.number("conv_kernel_size", most=MAX_BLOCK), checkpoint.number("conv_group_size")
        if size % group:
            raise checkpoint.refusal(f"its conv_group_size, {group}, does not divide its hidden_size, {size}")
        self.base = checkpoint.tensor(f"{prefix}base_kernel", 2, self.taps, size).unflatten(2, (-1, group))
        self.projection = checkpoint.matrix(f"{prefix}kernel_projection.weight", 2 * self.taps * size // group, size)

    def around(self, sublayer: Callable[[Tensor], Tensor], x: Tensor, places: Tensor) -> Tensor:
        """`places` are the rows' own in their blocks."""
        kernels = self.base + linear(x, self.projection).view(len(x), 2, self.taps, -1, 1)
        return self._filter(sublayer(self._filter(x, kernels[:, 0], places)), kernels[:, 1], places)

    def _filter(self, x: Tensor, kernels: Tensor, places: Tensor) -> Tensor:
        filtered = x * kernels[:, 0].flatten(1)
        for tap in range(1, self.taps):
            earlier = pad(x, (0, 0, tap, 0))[: len(x)].where(places[:, None] >= tap, 0)
            filtered = filtered + earlier * kernels[:, tap].flatten(1)
        return filtered


class BlockNetwork:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config, self.block_size = checkpoint.layer_config, checkpoint.number("block_size", most=MAX_BLOCK)
        self.rotary, size, self.eps = Rotary(checkpoint), config.hidden_size, config.rms_norm_eps
        self.embeddings, self.embedding_scale = embeddings_of(checkpoint), checkpoint.real("input_embedding_scale", 1)
        self.fc = checkpoint.matrix("fc.weight", size, size * len(checkpoint.setting("aux_hidden_state_layer_ids")))
        self.context_norm, self.norm = (checkpoint.tensor(f"{name}.weight", size) for name in ("hidden_norm", "norm"))
        prefixes = [f"layers.{index}." for index in range(config.num_hidden_layers)]
        self.layers = [Layer(checkpoint, prefix) for prefix in prefixes]
        self.convolutions = [
            [Convolution(checkpoint, f"{prefix}{half}_conv.") for half in ("attention", "mlp")]
            for prefix in prefixes
            if checkpoint.setting("conv_kernel_size", None)
        ]

    def context(self, states: Tensor, positions: Tensor) -> list[tuple[Tensor, ...]]:
        """Each layer's keys and values, from the target's `[T, layers * H]` states."""
        joined, rotation = linear(states, self.fc), self.rotary(positions)
        return [layer.keys_and_values(joined, self.context_norm, rotation) for layer in self.layers]

    def block(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """What the head reads, for blocks that follow each other."""
        x, rotation = look_up(self.embeddings, tokens), self.rotary(positions)
        if self.embedding_scale != 1:
            x = x * self.embedding_scale
        for index, layer in enumerate(self.layers):
            if self.convolutions:
                x = self._filtered_layer(index, x, rotation, attend)
            else:
                x = layer.after_attention(x, attend(index, *layer.before_attention(x, rotation)))
        return rms_norm(x, self.norm, self.eps)

    def _filtered_layer(self, index: int, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        layer, (first, second) = self.layers[index], self.convolutions[index]
        places = torch.arange(len(x), device=x.device) % self.block_size

        def attention(normed: Tensor) -> Tensor:
            return linear(attend(index, *layer.project(normed, rotation)).flatten(1), layer.output, layer.output_bias)

        x = x + first.around(attention, rms_norm(x, layer.input_norm, self.eps), places)
        return x + second.around(layer.mlp, rms_norm(x, layer.mlp_norm, self.eps), places)

"""distill_loss's two passes: torch's matrix products on tiles of bounded size, around the kernels on rows of logits.

The first takes a few tokens at a time, as a softmax needs its whole row. The second takes a few of the head's rows at
a time, so that their gradient is summed in float32 and rounded once. It gets by on the first's summary of each token.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from specops._library import ops

MOST_TOKENS = 256  # at a time: enough for BLAS to reach its speed
MOST_LOGITS = 1 << 24  # of one distribution at a time
MOST_WEIGHTS = 1 << 23  # of one head, widened at a time


class Options(NamedTuple):
    kind: str
    k: int
    temperature: float

    @property
    def summary_floats(self) -> int:
        """As LossSummary in csrc/loss/loss.h. The loss comes first."""
        return 6 + 2 * self.k * (self.kind == "top_k")


def runs(count: int, most: int) -> list[slice]:
    """Nearly equal runs that cover `range(count)`, the first being the longest."""
    length = -(-count // -(-count // most)) if count else 1
    return [slice(start, min(start + length, count)) for start in range(0, count, length)]


def token_runs(tokens: int, columns: int) -> list[slice]:
    return runs(tokens, min(MOST_TOKENS, max(MOST_LOGITS // columns, 1)))


class Workspace:
    """Float32 memory that is used again, as a new block costs a page fault every 1,024 values."""

    def __init__(self, like: Tensor) -> None:
        self.memory = like.new_empty(0, dtype=torch.float32)

    def take(self, rows: int, columns: int) -> Tensor:
        if len(self.memory) < rows * columns:
            self.memory = self.memory.new_empty(rows * columns)
        return self.memory[: rows * columns].view(rows, columns)


def pick(values: Tensor, dim: int, rows: Tensor | None, columns: slice) -> Tensor:
    """The entries of a run of the scored tokens: a view, unless `rows` lists them."""
    if rows is None:
        return values.narrow(dim, columns.start, columns.stop - columns.start)
    return values.index_select(dim, rows[columns])


class Head:
    """Gives tiles of a weight in float32. It keeps the last, so a head of one tile is gathered and widened once."""

    def __init__(self, weight: Tensor, rows: Tensor | None) -> None:
        self.weight, self.rows, self.space = weight, rows, Workspace(weight)
        self.kept: tuple[slice, Tensor] | None = None

    def tile(self, columns: slice) -> Tensor:
        if self.kept is None or self.kept[0] != columns:
            tile = pick(self.weight, 0, self.rows, columns)
            self.kept = columns, tile if tile.dtype == torch.float32 else self.space.take(*tile.shape).copy_(tile)
        return self.kept[1]

    def holds(self, weight: Tensor) -> bool:
        layouts = [(each.data_ptr(), each.dtype, each.shape, each.stride()) for each in (self.weight, weight)]
        return layouts[0] == layouts[1]


class Passes:
    """One call of the op. Its arguments arrive checked."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, target: Tensor, target_weight: Tensor | None, rows: Tensor | None,
        bias: Tensor | None, target_bias: Tensor | None, options: Options,
    ) -> None:  # fmt: skip
        # A GPU's values are not checked, and must still stay in bounds.
        self.rows = None if rows is None else rows.clamp(0, len(weight) - 1)
        self.hidden, self.target, self.bias, self.target_bias, self.options = hidden, target, bias, target_bias, options
        self.head, self.target_head = Head(weight, self.rows), None
        if target_weight is not None:
            self.target_head = self.head if self.head.holds(target_weight) else Head(target_weight, self.rows)
        self.columns = len(weight if rows is None else rows)
        depth = max(weight.shape[1], 1 if target_weight is None else target_weight.shape[1])
        self.tiles = runs(self.columns, max(MOST_WEIGHTS // depth, 1))
        self.spaces = Workspace(hidden), Workspace(hidden)

    def logits(self, tokens: slice, tiles: list[slice], with_target: bool = True) -> tuple[Tensor, Tensor | None]:
        """The student's and the target's, over neighbouring tiles."""
        columns = slice(tiles[0].start, tiles[-1].stop)
        shape = tokens.stop - tokens.start, columns.stop - columns.start
        ours, theirs = self.spaces[0].take(*shape), None
        products = [(self.hidden[tokens].float(), self.head, self.bias, ours)]
        if with_target and self.target_head is None:
            theirs = pick(self.target[tokens], 1, self.rows, columns)
        elif with_target and self.target_head is not None:
            theirs = self.spaces[1].take(*shape)
            products.append((self.target[tokens].float(), self.target_head, self.target_bias, theirs))
        for tile in tiles:
            for states, head, bias, logits in products:
                part = logits[:, tile.start - columns.start : tile.stop - columns.start]
                torch.mm(states, head.tile(tile).T, out=part)
                if bias is not None:
                    part += pick(bias, 0, self.rows, tile)
        return ours, theirs

    def by_tokens(self, with_slope: bool) -> tuple[Tensor, Tensor]:
        """Each token's summary, and the gradient of its loss by its hidden state (with no columns if not wanted)."""
        count, depth = self.hidden.shape
        summary = self.hidden.new_empty(count, self.options.summary_floats, dtype=torch.float32)
        slope = summary.new_zeros(count, depth * with_slope)
        for tokens in token_runs(count, self.columns):
            logits, target = self.logits(tokens, self.tiles)
            summary[tokens] = ops._loss_summaries.default(logits, target, *self.options)
            if with_slope:
                ops._loss_slopes.default(logits, target, *self.options, summary[tokens], 0, None)
                for tile in reversed(self.tiles):  # the last is still widened
                    slope[tokens].addmm_(logits[:, tile], self.head.tile(tile))
        return summary, slope

    def by_head_rows(self, summary: Tensor, upstream: Tensor, of_weight: Tensor | None, of_bias: Tensor | None) -> None:
        """Adds the gradients of the weight and the bias to those of the two that are given."""
        space = Workspace(summary)
        for tile in self.tiles:
            width = tile.stop - tile.start
            weight_sum = space.take(width, 0 if of_weight is None else of_weight.shape[1]).zero_()
            bias_sum = summary.new_zeros(width)
            for tokens in token_runs(len(summary), width):
                # top_k's summary holds all that it needs of the target.
                slopes, target = self.logits(tokens, [tile], with_target=self.options.kind != "top_k")
                ops._loss_slopes.default(slopes, target, *self.options, summary[tokens], tile.start, upstream[tokens])
                if of_weight is not None:
                    weight_sum.addmm_(slopes.T, unless_masked(self.hidden[tokens].float(), upstream[tokens]))
                if of_bias is not None:
                    bias_sum += slopes.sum(0)
            for gradient, total in ((of_weight, weight_sum), (of_bias, bias_sum)):
                if gradient is not None and self.rows is None:
                    gradient[tile] = total
                elif gradient is not None and self.rows is not None:
                    gradient.index_add_(0, self.rows[tile], total.to(gradient.dtype))


def unless_masked(values: Tensor, upstream: Tensor) -> Tensor:
    """Zeros for the tokens whose loss is not used, as their NaN would survive a product with 0."""
    return values.masked_fill((upstream == 0)[:, None], 0)

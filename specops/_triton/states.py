"""How the scans' launchers pass a batch and its tensors to Triton."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from specops._triton.launching import power_of_two, result

View = tuple[Any, ...] | None  # a tensor, then its strides


def view(tensor: Tensor | None, dims: int = 0, fixed: Sequence[int] = ()) -> View:
    """With strides of 0 up to `dims`. Those of the `fixed` dimensions are compiled in, to save 64-bit products."""
    if tensor is None:
        return None
    strides = *tensor.stride(), *[0] * (dims - tensor.dim())
    return tensor, *(tl.constexpr(stride) if dim in fixed else stride for dim, stride in enumerate(strides))


def flat(*tensors: Tensor | None) -> tuple[Any, ...]:
    """The tensors, then each one's first stride. Triton would specialise on both if they were in a view."""
    return *tensors, *(0 if tensor is None else tensor.stride(0) for tensor in tensors)


class Trees(NamedTuple):
    """The arguments that every scan has."""

    state: Tensor
    slots: Tensor
    cu_nodes: Tensor
    mask: Tensor | None
    fresh: Tensor | None
    newest: int
    chain: Tensor | None

    def by_launch(self) -> list["Trees"]:
        """Chains and trees need different kernels. Given flags, each launch leaves the other kind's requests alone."""
        if self.mask is None or self.chain is None:
            return [self._replace(chain=None)]
        return [self, self._replace(mask=None)]

    @property
    def busy(self) -> int:
        """The requests to plan for. Beside trees, that is one long prefill."""
        return 1 if self.mask is None and self.chain is not None else max(len(self.slots), 1)

    @property
    def words(self) -> int:
        return 0 if self.mask is None else self.mask.shape[1]

    @property
    def programs(self) -> int:
        """One for each request, and one to zero the rows after them."""
        return len(self.slots) + (not self.newest)

    def outputs(self, values: Tensor, out: Sequence[Tensor]) -> Tensor:
        return result(out, 0, values, len(self.slots) * self.newest if self.newest else len(values), *values.shape[1:])

    def shape(self, rows: int) -> dict[str, int]:
        """The batch, as a table of settings tells it from others."""
        return {"words": self.words, "requests": power_of_two(len(self.slots)), "nodes": power_of_two(rows)}

    def arguments(self, rows: int) -> tuple[Any, ...]:
        indices = flat(self.slots, self.fresh, self.chain, self.cu_nodes, self.mask)
        word_stride = 0 if self.mask is None else self.mask.stride(1)
        return *indices, word_stride, rows, len(self.slots), len(self.state), self.words, self.newest

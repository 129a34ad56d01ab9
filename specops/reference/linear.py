from torch import Tensor

from specops.reference._shared import checked


@checked
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = x.double() @ weight.double().T
    return (product if bias is None else product + bias.double()).float()

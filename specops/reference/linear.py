from torch import Tensor

from specops.reference._shared import checked
from specops.reference.weights import quantized_product


@checked
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = quantized_product(x, weight) if weight.dim() == 3 else x.double() @ weight.double().T
    return (product if bias is None else product + bias.double()).float()

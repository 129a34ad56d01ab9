import torch
from torch import Tensor

from specops.ops._table import op_from_fake

GROUP_INPUTS, PANEL_OUTPUTS = 32, 16  # as in csrc/weights/weights.h


def quantized_shape(outputs: int, inputs: int, bits: int) -> tuple[int, int, int]:
    return outputs, (inputs + GROUP_INPUTS - 1) // GROUP_INPUTS, 2 + GROUP_INPUTS * bits // 8


@op_from_fake()
def quantize_weight(weight: Tensor, bits: int, importance: Tensor | None = None) -> Tensor:
    """Rounds a weight to 8 or 4 bits in groups of 32 inputs, for `linear` and `lm_head_topk` on the CPU.

    Args:
        weight: `[N, K]` of any float type.
        bits: 8 or 4.
        importance: `[K]`, above 0: what an error costs at each input, such as that input's mean square.

    Returns:
        int8 `[N, ceil(K / 32), 34 or 18]`. Each 16 rows are interleaved, so it can be cut only at multiples of 16.
    """
    return weight.new_empty(quantized_shape(weight.shape[0], weight.shape[1], bits), dtype=torch.int8)

import torch
from torch import Tensor

from specops.reference._shared import checked


@checked
def expert_linear(x: Tensor, weight: Tensor, experts: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = x if x.dim() == 3 else x[:, None].expand(-1, experts.shape[1], -1)
    out = x.new_empty(*experts.shape, weight.shape[1], dtype=torch.float64)
    for expert in experts.unique().tolist():
        is_chosen = experts == expert
        out[is_chosen] = rows[is_chosen].double() @ weight[expert].double().T + (0 if bias is None else bias[expert])
    return out.float()

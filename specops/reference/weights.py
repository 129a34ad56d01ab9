import torch
from torch import Tensor
from torch.nn.functional import pad

from specops.ops.weights import GROUP_INPUTS, PANEL_OUTPUTS, quantized_shape
from specops.reference._shared import checked

# The codes, before rounding, at which a group's value of greatest magnitude is tried.
LEVELS = {8: torch.arange(6.0) - 128, 4: torch.arange(12.0) * 0.1875 - 9}
TINY = torch.finfo(torch.float32).tiny


def in_groups(values: Tensor) -> Tensor:
    padded = pad(values.float(), (0, -values.shape[-1] % GROUP_INPUTS))
    return padded.unflatten(-1, (padded.shape[-1] // GROUP_INPUTS, GROUP_INPUTS))


@checked
def quantize_weight(weight: Tensor, bits: int, importance: Tensor | None = None) -> Tensor:
    values, half = in_groups(weight)[:, :, None], 2 ** (bits - 1)  # [N, groups, trials, 32]
    extreme = values.gather(3, values.abs().argmax(3, keepdim=True))
    scales = (extreme / LEVELS[bits][:, None]).bfloat16().float()
    codes = (values * torch.where(scales.abs() >= TINY, 1 / scales, 0)).round().clamp(-half, half - 1)
    costs = 1 if importance is None else in_groups(importance)[:, None]
    best = ((values.double() - scales.double() * codes).square() * costs).sum(3, keepdim=True).argmin(2, keepdim=True)
    scales = scales.where(extreme.isfinite(), torch.nan).take_along_dim(best, 2).flatten(2)
    codes = codes.take_along_dim(best, 2).flatten(2).nan_to_num().int()
    if bits == 4:
        low, high = (codes + 8).unflatten(2, (4, 2, 4)).unbind(3)
        codes = (low | high << 4).flatten(2)
    panels = map(_panel, scales.bfloat16().split(PANEL_OUTPUTS), codes.to(torch.int8).split(PANEL_OUTPUTS))
    return torch.cat([*panels]).view(quantized_shape(len(weight), weight.shape[1], bits))


def _panel(scales: Tensor, codes: Tensor) -> Tensor:
    """Group by group: the outputs' scales, and then steps that have four bytes of every output."""
    steps = codes.unflatten(2, (codes.shape[2] // 4, 4)).permute(1, 2, 0, 3)
    return torch.cat([scales.view(torch.int8).transpose(0, 1).flatten(1), steps.flatten(1)], 1).flatten()


def dequantize_weight(weight: Tensor) -> Tensor:
    """What `quantize_weight`'s result stands for: float32 `[N, 32 * groups]`, with zeros past `K`."""
    _, groups, size = weight.shape
    if not weight.numel():
        return torch.zeros(len(weight), groups * GROUP_INPUTS)
    rows = []
    for panel in weight.split(PANEL_OUTPUTS):
        scales, steps = panel.view(groups, -1).split([2 * len(panel), (size - 2) * len(panel)], 1)
        codes = steps.unflatten(1, (-1, len(panel), 4)).permute(2, 0, 1, 3)
        if size - 2 < GROUP_INPUTS:
            codes = torch.cat([codes & 15, codes >> 4 & 15], 3) - 8
        rows.append((codes.flatten(2) * scales.contiguous().view(torch.bfloat16).float().T[..., None]).flatten(1))
    return torch.cat(rows)


def quantized_product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in float64, with each group of `x` rounded to 8 bits."""
    values = in_groups(x)
    scales = (values.abs().amax(-1, keepdim=True) / 127).clamp(min=TINY)
    return ((values / scales).round().double() * scales).flatten(-2) @ dequantize_weight(weight).double().T

"""transformers' recurrent layers on our scans. Its models share these few functions, and keep their own forward."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from specops._library import ops

# The arguments of a scan that its commit does not take.
OUTPUT_ONLY = {"weight", "bias", "silu", "C", "D", "z", "q", "scale"}


@dataclass
class Scans:
    """Each layer scans its stored state, and leaves its inputs here for one commit of them all."""

    slots: Tensor
    fresh: Tensor | None
    calls: dict[int, tuple[str, dict[str, Any]]] = field(default_factory=dict)

    def scan(self, number: int, family: str, plan: Any, nodes: dict[str, Tensor], **fixed: Any) -> Tensor:
        """`nodes` are the arguments that have a row for each node."""
        return self._call(number, family, nodes | fixed, cu_nodes=plan.cu_nodes, mask=plan.mask)

    def _call(self, number: int, family: str, arguments: dict[str, Any], **trees: Any) -> Tensor:
        self.calls[number] = family, arguments
        return getattr(ops, f"{family}_tree_scan").default(slots=self.slots, fresh=self.fresh, **trees, **arguments)

    def commit(self, cu_nodes: Tensor, path: Tensor | None, lengths: Tensor) -> None:
        alike = defaultdict(list)  # one commit takes the layers of one shape, with the same options
        for family, arguments in self.calls.values():
            needed = {name: value for name, value in arguments.items() if name not in OUTPUT_ONLY}
            kinds = ((value.shape, value.dtype) if isinstance(value, Tensor) else value for value in needed.values())
            alike[family, tuple(kinds)].append(needed)
        for (family, _), calls in alike.items():
            lists = {name: [call[name] for call in calls] for name in calls[0] if isinstance(calls[0][name], Tensor)}
            getattr(ops, f"{family}_commit").default(
                slots=self.slots, cu_nodes=cu_nodes, path=path, lengths=lengths, fresh=self.fresh, **calls[0] | lists
            )


class LevelScans(Scans):
    """A drafter's. Each layer is given one level, joins it to the levels before, and gets back only its outputs."""

    def __init__(self, slots: Tensor) -> None:
        super().__init__(slots, None)
        # The roots are in the states already, so node 0 has an empty mask and is never read.
        self.mask = slots.new_zeros(len(slots), 1, dtype=torch.int32)

    def scan(self, number: int, family: str, plan: Any, nodes: dict[str, Tensor], **fixed: Any) -> Tensor:
        newest = len(plan.mask) // len(self.slots)
        if number == 0:
            level = plan.mask.clone()
            level[:, 0] &= ~1
            self.mask = self._join(pad(self.mask, (0, level.shape[1] - self.mask.shape[1])), level)
            self.cu_nodes = torch.arange(0, len(self.mask) + 1, len(self.mask) // len(self.slots), device=level.device)
        earlier = self.calls[number][1] if number in self.calls else {name: nodes[name][::newest] for name in nodes}
        whole = {name: self._join(earlier[name], rows) for name, rows in nodes.items()}
        return self._call(number, family, whole | fixed, cu_nodes=self.cu_nodes, mask=self.mask, newest=newest)

    def _join(self, earlier: Tensor, level: Tensor) -> Tensor:
        return torch.cat([rows.unflatten(0, (len(self.slots), -1)) for rows in (earlier, level)], 1).flatten(0, 1)


def _convolution(
    active: Any, conv: Any, x: Tensor, cache: Any, layer_idx: int, activation: str | None = None, **unused: Any
) -> Tensor:
    from transformers.activations import ACT2FN

    weight, silu = conv.weight[:, 0], activation in ("silu", "swish")
    if unused.get("dilation", 1) != 1:
        raise ValueError("its convolution is dilated")
    shape = len(weight), weight.shape[1] - 1
    y = active.scan("conv", shape, {"x": x[0].T}, weight=weight, bias=conv.bias, silu=silu).T[None]
    return y if silu or activation is None else ACT2FN[activation](y)


def _mamba(active: Any, own: Any, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, z: Tensor, *_: Any, **__: Any) -> Tensor:
    nodes = {name: rows[:, None] for name, rows in dict(x=x[0].T, dt=dt[0].T, B=B[0], C=C[0], z=z[0].T).items()}
    A, bias = -own.A_log.float().exp()[None], None if own.dt_proj.bias is None else own.dt_proj.bias[None]
    return active.scan("ssm", A.shape, nodes, A=A, D=own.D[None], dt_bias=bias, dt_softplus=True).permute(1, 2, 0)


def _mamba2(active: Any, own: Any, x: Tensor, B: Tensor, C: Tensor, dt: Tensor, *_: Any, **__: Any) -> Tensor:
    shape, groups = (own.num_heads, own.head_dim, own.ssm_state_size), (own.n_groups, -1)
    nodes = dict(x=x[0].unflatten(1, shape[:2]), dt=dt[0], B=B[0].unflatten(1, groups), C=C[0].unflatten(1, groups))
    least, most = own.time_step_limit or (None, None)
    return active.scan(
        "ssm", shape, nodes,
        A=-own.A_log.float().exp(), D=own.D, dt_bias=own.dt_bias, dt_softplus=True, dt_min=least, dt_max=most,
    ).flatten(1)[None]  # fmt: skip


def _delta(
    active: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    nodes, normalises = (
        dict(q=q[0], k=k[0], v=v[0], g=g[0], beta=beta[0]),
        options.get("use_qk_l2norm_in_kernel", False),
    )
    return active.scan("delta", (*v.shape[2:], k.shape[3]), nodes, qk_l2norm=normalises)[None], None


SCANS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _convolution,
    "mamba_scan_forward": _mamba,
    "mamba2_scan_forward": _mamba2,
    "torch_chunk_gated_delta_rule": _delta,
    "chunk_kimi_delta_attention": _delta,
}

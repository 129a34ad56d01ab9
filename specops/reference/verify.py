import math
from dataclasses import dataclass

import torch
from torch import Tensor

from specops.reference import noise
from specops.reference._shared import MAX_NODES, checked, request_rows, unpack_bits


def filtered_law(logits: Tensor, temperature: float, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0) -> Tensor:
    """The float64 probabilities that a row of logits has under the sampling controls."""
    logits = logits.double()
    top = logits.max()
    if not temperature > 0 or top_k == 1:
        return torch.nn.functional.one_hot(logits.argmax(), len(logits)).double()
    weights = torch.where(logits == top, 1.0, ((logits - top) / min(temperature, 1e38)).exp())
    if 0 < top_k < len(logits):
        weights = weights * (logits >= logits.topk(top_k).values[-1])
    if top_p < 1:
        rising, order = logits.sort()
        mass_from = torch.cat([weights[order].flip(0).cumsum(0).flip(0), weights.new_zeros(1)])
        likelier = mass_from[torch.searchsorted(rising, logits.contiguous(), right=True)]
        weights = weights * ((likelier < top_p * weights.sum()) | (logits == top))
    if min_p > 0:
        weights = weights * (weights >= min(min_p, 1))
    return weights / weights.sum()


def _draw(law: Tensor, key: int) -> int:
    return int((law.log() + noise.gumbel(key, torch.arange(len(law), device=law.device))).argmax())


def _draft_weights(row: Tensor, columns: Tensor) -> Tensor:
    present = (columns >= 0) & (columns < len(row))
    weights = row.double()[columns.long() * present]
    return torch.where(present & (weights > 0) & weights.isfinite(), weights, 0.0)


@dataclass
class _Child:
    node: int
    token: int
    coin: float


def _ratio_tests(p: Tensor, q: Tensor, children: list[_Child], replaces: bool, key: int) -> tuple[int, int]:
    """The token after a node with drawn children, and the child that was accepted or -1."""
    for child in children:
        proposal = q / q.sum() if q[child.token] > 0 else torch.zeros_like(q).index_fill(0, _at(q, child.token), 1)
        if child.coin * proposal[child.token] < p[child.token]:
            return child.token, child.node
        p = (p - proposal).clamp(min=0)
        p = p / p.sum()
        if not replaces:
            q = q.index_fill(0, _at(q, child.token), 0)
    return _draw(p, key), -1


def _at(row: Tensor, token: int) -> Tensor:
    return torch.tensor(token, device=row.device)


@checked
def verify(
    logits: Tensor,
    tokens: Tensor,
    parents: Tensor,
    cu_nodes: Tensor,
    max_len: int,
    *,
    temperature: Tensor | None = None,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
    allowed: Tensor | None = None,
    stop_tokens: Tensor | None = None,
    max_tokens: Tensor | None = None,
    drawn: str = "fixed",
    rule: str = "token",
    draft_probs: Tensor | None = None,
    draft_rows: Tensor | None = None,
    draft_columns: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    total, vocabulary = logits.shape
    spans = request_rows(cu_nodes, total)
    token_of, parent_of = tokens.tolist(), parents.tolist()
    draft_count = 0 if draft_probs is None else len(draft_probs)
    default_rows = [-1] * total if draft_probs is None else list(range(total))
    draft_row_of = default_rows if draft_rows is None else draft_rows.tolist()
    columns = torch.arange(vocabulary, device=logits.device) if draft_columns is None else draft_columns

    def walk(request: int, rows: range | None) -> tuple[list[int], list[int], int]:
        if rows is None or len(rows) > MAX_NODES or not all(-1 <= parent_of[r] < i for i, r in enumerate(rows)):
            return [], [], -2
        used_rows = [draft_row_of[rows[parent_of[row]]] for row in rows if parent_of[row] >= 0]
        if not all(-1 <= row < draft_count for row in used_rows):
            return [], [], -2
        has_draws = any(row >= 0 for row in used_rows)

        def control(values: Tensor | None, default: float) -> float:
            return default if values is None else values[request].item()

        seed, position, limit = int(control(seeds, 0)), int(control(positions, 0)), control(max_tokens, math.inf)
        filters = control(temperature, 0), int(control(top_k, 0)), control(top_p, 1), control(min_p, 0)
        greedy = not filters[0] > 0 or filters[1] == 1
        stops = [] if stop_tokens is None else stop_tokens[request].tolist()
        emitted: list[int] = []
        path: list[int] = []
        node = 0 if rows else -1
        if rows and limit <= 0:
            return [], [], 2
        while node >= 0 and len(emitted) < max_len:
            row = logits[rows[node]].double()
            masked = (
                row if allowed is None else row.masked_fill(~unpack_bits(allowed[rows[node]])[:vocabulary], -math.inf)
            )
            if row.isnan().any() or masked.max() == -math.inf:
                return emitted, path, -1
            p = filtered_law(masked, *filters)
            children = [
                _Child(i, token_of[r], noise.uniform(noise.stream_key(seed, position, noise.ACCEPT, i)))
                for i, r in enumerate(rows)
                if parent_of[r] == node and 0 <= token_of[r] < vocabulary
            ]
            if has_draws:
                key = noise.stream_key(seed, position, noise.EMIT, node)
            else:
                key = noise.stream_key(seed, position + len(emitted), noise.FIXED, 0)
            path.append(node)
            if draft_probs is not None and children and draft_row_of[rows[node]] >= 0 and not greedy:
                q = _draft_weights(draft_probs[draft_row_of[rows[node]]], columns)
                token, node = _ratio_tests(p, q, children, drawn == "with_replacement", key)
            else:
                token = _draw(p, key)
                node = next((child.node for child in children if child.token == token), -1)
            emitted.append(token)
            if token in stops or len(emitted) >= limit:
                return emitted, path, 1 if token in stops else 2
        return emitted, path, 0

    runs = [walk(request, rows) for request, rows in enumerate(spans)]

    def padded(lists: list[list[int]], dtype: torch.dtype) -> Tensor:
        full = [values + [-1] * (max_len - len(values)) for values in lists]
        return torch.tensor(full, dtype=dtype, device=logits.device).reshape(len(runs), max_len)

    return (
        padded([run[0] for run in runs], torch.int64),
        padded([run[1] for run in runs], torch.int32),
        torch.tensor([len(run[0]) for run in runs], dtype=torch.int32, device=logits.device),
        torch.tensor([run[2] for run in runs], dtype=torch.int32, device=logits.device),
    )

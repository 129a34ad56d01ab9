"""What a Llama-like layer does between its matrix products. Sums are float32, and each result is rounded once."""

import triton
import triton.language as tl

from specops._triton.shared_kernels import await_inputs

REQUESTS_A_LOAD = tl.constexpr(128)
INDICES = ["block_table", "prefix_lens", "cu_nodes"]


@triton.jit
def add_and_normalise(
    x, addend, weight, total, normed, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    await_inputs(PDL)
    columns = tl.arange(0, BLOCK)
    inside, places = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    gains = tl.load(weight + columns, mask=inside, other=0.0).to(tl.float32)
    values = tl.load(x + places, mask=inside, other=0.0).to(tl.float32)
    if addend is not None:
        rounded = (values + tl.load(addend + places, mask=inside, other=0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + places, rounded, mask=inside)
        values = rounded.to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 0) / WIDTH + eps)
    tl.store(normed + places, values * scale * gains, mask=inside)


@triton.jit
def _halves(heads, places, inside, HALF: tl.constexpr):
    first = tl.load(heads + places, mask=inside, other=0.0)
    return first.to(tl.float32), tl.load(heads + places + HALF, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _rotated(heads, places, inside, norm, eps, cos, sin, row, columns, HALF: tl.constexpr):
    """The two halves of some heads of one row, after their own norm and the rotary embedding, if they have those."""
    first, second = _halves(heads, places, inside, HALF)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + eps)[:, None]
        first_gains, second_gains = _halves(norm, columns, columns < HALF, HALF)
        first, second = first * scale * first_gains, second * scale * second_gains
    if cos is not None:
        first_cos, second_cos = _halves(cos, row * (2 * HALF) + columns, columns < HALF, HALF)
        first_sin, second_sin = _halves(sin, row * (2 * HALF) + columns, columns < HALF, HALF)
        first, second = first * first_cos - second * first_sin, second * second_cos + first * second_sin
    return first, second


@triton.jit
def _store_halves(heads, places, first, second, inside, HALF: tl.constexpr):
    tl.store(heads + places, first, mask=inside)
    tl.store(heads + places + HALF, second, mask=inside)


@triton.jit(do_not_specialize=["table_stride", "requests"], do_not_specialize_on_alignment=INDICES)
def rotate_and_append(
    q, k, v, q_norm, k_norm, cos, sin, rotated_q, rotated_k, k_cache, v_cache, block_table, prefix_lens, cu_nodes,
    page_stride, slot_stride, head_stride, table_stride, requests, eps,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HALF: tl.constexpr, PAGE_SIZE: tl.constexpr,
    BLOCK_GROUP: tl.constexpr, BLOCK_HALF: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program has one KV head of one row, with its query heads. All loads come before the first store."""
    await_inputs(PDL)
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns, members = tl.arange(0, BLOCK_HALF)[None, :], tl.arange(0, BLOCK_GROUP)[:, None]
    in_key = columns < HALF
    in_queries = in_key & (members < GROUP)
    key_places = (row * KV_HEADS + head) * (2 * HALF) + columns
    query_places = ((row * KV_HEADS + head) * GROUP + members) * (2 * HALF) + columns
    first_q, second_q = _rotated(q, query_places, in_queries, q_norm, eps, cos, sin, row, columns, HALF)
    first_k, second_k = _rotated(k, key_places, in_key, k_norm, eps, cos, sin, row, columns, HALF)
    first_v, second_v = _halves(v, key_places, in_key, HALF)

    request, counted = 0, 0
    while counted < requests:
        others = counted + tl.arange(0, REQUESTS_A_LOAD)
        ends = tl.load(cu_nodes + 1 + others, mask=others < requests, other=0)
        request += tl.sum(((others < requests) & (ends <= row)).to(tl.int32), 0)
        counted += REQUESTS_A_LOAD
    prefix = tl.load(prefix_lens + request, mask=request < requests, other=-1)
    position, is_node = prefix + row - tl.load(cu_nodes + request), prefix >= 0
    page = tl.load(block_table + request * table_stride + position // PAGE_SIZE, mask=is_node, other=0).to(tl.int64)
    stored = page * page_stride + position % PAGE_SIZE * slot_stride + head * head_stride + columns
    in_cache = columns < tl.where(is_node, HALF, 0)

    _store_halves(rotated_q, query_places, first_q, second_q, in_queries, HALF)
    _store_halves(rotated_k, key_places, first_k, second_k, in_key, HALF)
    _store_halves(k_cache, stored, first_k, second_k, in_cache, HALF)
    _store_halves(v_cache, stored, first_v, second_v, in_cache, HALF)


@triton.jit
def swiglu(gate, up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, places = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    gates = tl.load(gate + places, mask=inside, other=0.0).to(tl.float32)
    ups = tl.load(up + places, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + places, gates * tl.sigmoid(gates) * ups, mask=inside)

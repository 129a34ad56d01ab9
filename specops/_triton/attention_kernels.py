"""Paged tree attention in Triton. Nothing is hoisted out of its loops, where it would hold registers throughout."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from specops._triton.schedule_kernels import Batch, find_piece, order_merge, skip_merge, start_walk, store_piece
from specops._triton.shared_kernels import LOG2_E, LOWEST, offset
from specops._triton.tile_kernels import (
    Table,
    find_needed,
    find_pages,
    find_runs,
    hide_unseen,
    key_rows,
    load_heads,
    normalise,
    open_keys,
    open_rows,
    open_step,
    scores_by_slices,
    tanh,
)

# What changes from step to step, or from layer to layer, must not cause a new compilation.
VARYING = [
    "table_row_stride", "prefix_stride", "cu_stride", "mask_row_stride", "word_stride", "chain_stride",
    "windows_stride", "rows", "requests", "pages", "capacity", "words", "window", "keep_first", "lane_bits", "is_early",
]  # fmt: skip
UNALIGNED = ["block_table", "prefix_lens", "cu_nodes", "mask", "chain", "windows", "sinks", "k_scale", "v_scale"]


@triton.jit
def _read_keys(
    q_rows, asks, caches, table, page, keys, steps, reach, score_scale, softcap, PAGE_SIZE: tl.constexpr,
    K_SLOT_STRIDE: tl.constexpr, V_SLOT_STRIDE: tl.constexpr, KEY_DIM: tl.constexpr, KEY_MAIN: tl.constexpr,
    KEY_REST: tl.constexpr, VALUE_DIM: tl.constexpr, FIRST_V: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_N: tl.constexpr, HAS_SOFTCAP: tl.constexpr, DOT: tl.constexpr, ALIGNMENT: tl.constexpr, V_IS_K: tl.constexpr,
    IS_LATENT: tl.constexpr,
):  # fmt: skip
    """A piece's weighted sums, its top scores and the sums of its weights. `page` is for the first step."""
    BLOCK_M: tl.constexpr = q_rows.shape[0]
    SHARES_ROWS: tl.constexpr = IS_LATENT or BLOCK_M < 64  # among warps, so weights are summed only at the end
    k_head, k_page_stride, v_head, v_page_stride = caches
    q_main = load_heads(q_rows, asks, 0, KEY_MAIN, KEY_DIM, DOT) if KEY_MAIN > 0 else None
    q_rest = load_heads(q_rows, asks, KEY_MAIN, KEY_REST, KEY_DIM, DOT) if KEY_REST > 0 else None
    total, top = tl.zeros((BLOCK_M, BLOCK_V), tl.float32), tl.full((BLOCK_M,), LOWEST, tl.float32)
    weight_sums = tl.zeros((BLOCK_M, BLOCK_N) if SHARES_ROWS else (BLOCK_M,), tl.float32)
    for index in tl.range(steps, num_stages=2 if IS_LATENT else None, disable_licm=True):
        step = open_step(index, keys, BLOCK_N)
        needed, slot = find_needed(step, reach, BLOCK_N), find_runs(step, table, PAGE_SIZE, BLOCK_N)[1]
        k_rows = key_rows(k_head, page, slot, table, k_page_stride, K_SLOT_STRIDE, BLOCK_N, ALIGNMENT)
        if KEY_MAIN > 0:  # a NaN in a key that no row sees stays in that key's scores, which are replaced
            stored = load_heads(k_rows, needed if V_IS_K else None, 0, KEY_MAIN, KEY_DIM, DOT)
            main_columns = tl.trans(stored)
        if KEY_REST > 0:
            rest_columns = tl.trans(load_heads(k_rows, None, KEY_MAIN, KEY_REST, KEY_DIM, DOT))
        if not V_IS_K:
            v_rows = key_rows(v_head, page, slot, table, v_page_stride, V_SLOT_STRIDE, BLOCK_N, ALIGNMENT)
            stored = load_heads(v_rows, needed, FIRST_V, BLOCK_V, VALUE_DIM, DOT)
        page = find_pages(index + 1, keys, table, PAGE_SIZE, BLOCK_N)

        # Always so. Triton asks for the next keys after a loop's products, but before a closing branch:
        # with only two buffers, that is what lets loads and products overlap.
        if step.base < step.end if IS_LATENT else True:
            if KEY_MAIN == 0:
                scores = scores_by_slices(q_rows, k_rows, needed, KEY_DIM)
            else:
                scores = tl.dot(q_main, main_columns, input_precision="tf32x3")
            scores *= score_scale
            if KEY_REST > 0:  # scaled apart, or warps that share rows would each compute the whole of both products
                scores += tl.dot(q_rest, rest_columns, input_precision="tf32x3") * score_scale
            if HAS_SOFTCAP:
                scores = tanh(scores) * (softcap * LOG2_E)
            # Triton gives each warp 16 rows if it sees one product feed the other, which the branch in
            # `hide_unseen` conceals. That suits a tall tile. In a short one, warps would repeat each other's rows.
            seen = hide_unseen(scores, step, reach)
            scores = tl.where(step.is_edge, seen, scores) if BLOCK_M >= 64 and BLOCK_M >= BLOCK_V else seen

            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            total = tl.dot(weights.to(DOT), stored, total * fade[:, None], input_precision="tf32x3")
            if SHARES_ROWS:
                weight_sums = tl.fma(weight_sums, fade[:, None], weights)
            else:
                weight_sums = tl.fma(weight_sums, fade, tl.sum(weights, 1))
            top = new_top
    return total, top, tl.sum(weight_sums, 1) if SHARES_ROWS else weight_sums


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=UNALIGNED)
def attend(
    out, lse, parts, part_lse, merges, q, k_cache, v_cache, block_table, prefix_lens, cu_nodes, mask, chain, windows,
    sinks, k_scale, v_scale, q_row_stride, q_head_stride, k_page_stride, k_head_stride, v_page_stride, v_head_stride,
    table_row_stride, table_stride, prefix_stride, cu_stride, mask_row_stride, word_stride, chain_stride,
    windows_stride, sink_stride, k_scale_stride, v_scale_stride, rows, requests, pages, any_page_size, capacity, words,
    window, keep_first, lane_bits, multiprocessors, is_early, scale, softcap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE_SIZE: tl.constexpr, K_SLOT_STRIDE: tl.constexpr,
    V_SLOT_STRIDE: tl.constexpr, KEY_DIM: tl.constexpr, KEY_MAIN: tl.constexpr, KEY_REST: tl.constexpr,
    VALUE_DIM: tl.constexpr, FIRST_V: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    HAS_SOFTCAP: tl.constexpr, DOT: tl.constexpr, ALIGNMENT: tl.constexpr, V_IS_K: tl.constexpr,
    IS_LATENT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Grid: as many programs as the chip holds at once. `words` is negative when there is no mask.

    IS_LATENT is for MLA on Hopper. Two warpgroups share 64 rows: each scores half of a step's keys, and sums half of
    the values' columns. The queries and two steps of keys fill shared memory, where the tensor cores read them.

    With `is_early`, a program finds its first piece while the kernel before still runs, and rehearses it in turn 0,
    with no queries and no stores. That fetches the code and the first keys, which a layer's weights have evicted.
    """
    if PDL:
        gdc_launch_dependents()
        if is_early == 0:
            gdc_wait()
    batch = Batch(
        cu_nodes, cu_stride, prefix_lens, prefix_stride, windows, windows_stride, rows, requests, capacity, window,
        keep_first, lane_bits,
    )  # fmt: skip
    masks = mask, mask_row_stride, word_stride, words, chain, chain_stride
    share, cursor = start_walk(batch, multiprocessors, KV_HEADS, GROUP, BLOCK_M)
    has_ordered, first_turn = False, 1 - is_early
    while tl.condition(cursor.at < share.end, disable_licm=True):
        piece, cursor = find_piece(batch, share, cursor, GROUP, BLOCK_M)
        if piece.is_mine:
            nodes, q_heads, live, results = open_rows(piece, KV_HEADS, GROUP, BLOCK_M)
            reach, keys = open_keys(batch, piece, nodes, masks, GROUP, BLOCK_N)
            table = Table(block_table + offset(piece.request, table_row_stride), table_stride, pages, any_page_size)
            page = find_pages(0, keys, table, PAGE_SIZE, BLOCK_N)
            q_rows = q + offset(piece.begin + nodes, q_row_stride) + offset(q_heads, q_head_stride)
            k_head, v_head = k_cache + offset(piece.head, k_head_stride), v_cache + offset(piece.head, v_head_stride)
            for turn in tl.range(first_turn, 2, num_stages=1, disable_licm=True):
                if turn == 1:
                    if PDL:
                        gdc_wait()
                    order_merge(merges, piece, results, GROUP)
                is_due = tl.where(turn == 1, live, False)
                asks = tl.where(keys.steps > 0, is_due, False)  # a padding request's queries are never read
                steps = tl.where(turn == 1, keys.steps, tl.minimum(keys.steps, 2))
                score_scale = scale / softcap if HAS_SOFTCAP else scale * LOG2_E
                if k_scale is not None:
                    score_scale *= tl.load(k_scale + offset(piece.head, k_scale_stride)).to(tl.float32)
                sums = _read_keys(
                    q_rows, asks, (k_head, k_page_stride, v_head, v_page_stride), table, page, keys, steps, reach,
                    score_scale, softcap, PAGE_SIZE, K_SLOT_STRIDE, V_SLOT_STRIDE, KEY_DIM, KEY_MAIN, KEY_REST,
                    VALUE_DIM, FIRST_V, BLOCK_V, BLOCK_N, HAS_SOFTCAP, DOT, ALIGNMENT, V_IS_K, IS_LATENT,
                )  # fmt: skip
                values, log_sums = normalise(sums, piece, q_heads, sinks, sink_stride, v_scale, v_scale_stride)
                store_piece(values, log_sums, results, is_due, piece, (out, lse, parts, part_lse), FIRST_V, VALUE_DIM)
            has_ordered, first_turn = has_ordered | (not piece.is_first), 1
    if PDL:
        gdc_wait()
    if not has_ordered:
        skip_merge(merges, BLOCK_M)

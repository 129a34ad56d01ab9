"""Paged tree attention in Triton. Nothing is hoisted out of its loops, where it would hold registers throughout."""

import triton
import triton.language as tl

from specops._triton.schedule_kernels import Batch, find_piece, order_merge, start_walk, store_piece
from specops._triton.shared_kernels import LOG2_E, LOWEST, await_inputs, offset
from specops._triton.tile_kernels import (
    find_pages,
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
    "windows_stride", "rows", "requests", "pages", "capacity", "words", "window", "keep_first", "lane_bits",
]  # fmt: skip
UNALIGNED = ["block_table", "prefix_lens", "cu_nodes", "mask", "chain", "windows", "sinks", "k_scale", "v_scale"]


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=UNALIGNED)
def attend(
    out, lse, parts, part_lse, merges, q, k_cache, v_cache, block_table, prefix_lens, cu_nodes, mask, chain, windows,
    sinks, k_scale, v_scale, q_row_stride, q_head_stride, k_byte_strides, k_head_stride, v_byte_strides, v_head_stride,
    table_row_stride, table_stride, prefix_stride, cu_stride, mask_row_stride, word_stride, chain_stride,
    windows_stride, sink_stride, k_scale_stride, v_scale_stride, rows, requests, pages, any_page_size, capacity, words,
    window, keep_first, lane_bits, multiprocessors, scale, softcap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE_SIZE: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, HAS_SOFTCAP: tl.constexpr,
    DOT: tl.constexpr, KEY_MAIN: tl.constexpr, KEY_REST: tl.constexpr, FIRST_V: tl.constexpr, BLOCK_V: tl.constexpr,
    V_IS_K: tl.constexpr, IS_LATENT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Grid: as many programs as the chip holds at once. `words` is negative when there is no mask.

    IS_LATENT is for MLA on Hopper. Two warpgroups share 64 rows: each scores half of a step's keys, and sums half of
    the values' columns. The queries and two steps of keys fill shared memory, where the tensor cores read them.
    """
    await_inputs(PDL)
    batch = Batch(
        cu_nodes, cu_stride, prefix_lens, prefix_stride, windows, windows_stride, rows, requests, capacity, window,
        keep_first, lane_bits,
    )  # fmt: skip
    masks = mask, mask_row_stride, word_stride, words, chain, chain_stride
    share, cursor = start_walk(batch, merges, multiprocessors, KV_HEADS, GROUP, BLOCK_M)
    while tl.condition(cursor.at < share.end, disable_licm=True):
        piece, cursor = find_piece(batch, share, cursor, GROUP, BLOCK_M)
        if piece.is_mine:
            nodes, q_heads, live, results = open_rows(piece, KV_HEADS, GROUP, BLOCK_M)
            order_merge(merges, piece, results, live)
            reach, keys = open_keys(batch, piece, nodes, masks, GROUP, BLOCK_N)
            q_rows = q + offset(piece.begin + nodes, q_row_stride) + offset(q_heads, q_head_stride)
            asks = tl.where(keys.steps > 0, live, False)  # a padding request's queries are never read
            q_main = load_heads(q_rows, asks, 0, KEY_MAIN, KEY_DIM, DOT) if KEY_MAIN > 0 else None
            q_rest = load_heads(q_rows, asks, KEY_MAIN, KEY_REST, KEY_DIM, DOT) if KEY_REST > 0 else None
            score_scale = scale / softcap if HAS_SOFTCAP else scale * LOG2_E
            if k_scale is not None:
                score_scale *= tl.load(k_scale + offset(piece.head, k_scale_stride)).to(tl.float32)
            table_row = block_table + offset(piece.request, table_row_stride)
            k_head, v_head = k_cache + offset(piece.head, k_head_stride), v_cache + offset(piece.head, v_head_stride)

            total, top = tl.zeros((BLOCK_M, BLOCK_V), tl.float32), tl.full((BLOCK_M,), LOWEST, tl.float32)
            # Where a row crosses the warpgroups, its weights are summed only at the end.
            weight_sums = tl.zeros((BLOCK_M, BLOCK_N) if IS_LATENT else (BLOCK_M,), tl.float32)
            for index in tl.range(keys.steps, num_stages=2 if IS_LATENT else None, disable_licm=True):
                step, needed = open_step(index, keys, reach, BLOCK_N)
                page, slot = find_pages(step, table_row, table_stride, pages, any_page_size, PAGE_SIZE, BLOCK_N)
                k_rows = key_rows(k_head, page, slot, k_byte_strides)
                if KEY_MAIN > 0:
                    stored = load_heads(k_rows, needed, 0, KEY_MAIN, KEY_DIM, DOT)
                    main_columns = tl.trans(stored)
                if KEY_REST > 0:
                    rest_columns = tl.trans(load_heads(k_rows, needed, KEY_MAIN, KEY_REST, KEY_DIM, DOT))
                # Always so. Triton asks for the next keys after a loop's products, but before a closing branch:
                # with only two buffers, that is what lets loads and products overlap.
                if step.base < step.end if IS_LATENT else True:
                    if KEY_MAIN == 0:
                        scores = scores_by_slices(q_rows, k_rows, needed, KEY_DIM)
                    else:
                        scores = tl.dot(q_main, main_columns, input_precision="tf32x3")
                    scores *= score_scale
                    if KEY_REST > 0:  # scaled apart, or warps that share rows would each compute both products whole
                        scores += tl.dot(q_rest, rest_columns, input_precision="tf32x3") * score_scale
                    if HAS_SOFTCAP:
                        scores = tanh(scores) * (softcap * LOG2_E)
                    # Triton gives each warp 16 rows if it sees one product feed the other, which the branch in
                    # `hide_unseen` conceals. That suits a tall tile. In a short one, warps would repeat their rows.
                    seen = hide_unseen(scores, step, reach)
                    scores = tl.where(step.is_edge, seen, scores) if BLOCK_M >= 64 and BLOCK_M >= BLOCK_V else seen

                    new_top = tl.maximum(top, tl.max(scores, 1))
                    weights, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
                    if not V_IS_K:
                        v_rows = key_rows(v_head, page, slot, v_byte_strides)
                        stored = load_heads(v_rows, needed, FIRST_V, BLOCK_V, VALUE_DIM, DOT)
                    total = tl.dot(weights.to(DOT), stored, total * fade[:, None], input_precision="tf32x3")
                    if IS_LATENT:
                        weight_sums = tl.fma(weight_sums, fade[:, None], weights)
                    else:
                        weight_sums = tl.fma(weight_sums, fade, tl.sum(weights, 1))
                    top = new_top

            weight_sum = tl.sum(weight_sums, 1) if IS_LATENT else weight_sums
            total, top = normalise(total, top, weight_sum, piece, q_heads, sinks, sink_stride, v_scale, v_scale_stride)
            store_piece(total, top, results, live, piece, (out, lse, parts, part_lse), FIRST_V, VALUE_DIM)

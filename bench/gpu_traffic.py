"""A model of the bytes that a call's blocks load and store, from its grids and tiles, and the least that could do.

A load counts even if a cache would serve it. Index tensors count once, and loads within one block are not repeated.
"""

import math

import torch
from torch.utils._pytree import tree_leaves

from bench.gpu_shapes import PATH


def size(*values):
    return sum(leaf.nbytes for leaf in tree_leaves(values) if torch.is_tensor(leaf))


def _attention(given, launches):
    """For requests of one size on 132 multiprocessors, shared out as `schedule_kernels.start_walk` does."""
    from specops._triton import schedule_kernels as schedule

    options, q, requests = launches[0].options, given["q"], len(given["prefix_lens"])
    is_latent = options["V_IS_K"]
    caches = size(given["k_cache"], None if is_latent else given["v_cache"])
    readers = math.ceil(len(q) / requests * options["GROUP"] / options["BLOCK_M"])
    tiles, keys = readers * requests * options["KV_HEADS"], int(given["prefix_lens"][0]) + len(q) // requests
    total = tiles * (keys + schedule.START_COST.value)
    rounds = max(total // schedule.LEAST_CROWDED_SHARE.value // 132, 1)
    programs = min(launches[0].grid[0], rounds * 132, max(total // schedule.LEAST_SHARE.value, 1))
    even = programs // tiles * tiles or math.ceil(tiles / math.ceil(tiles / programs))
    programs = even if even * 16 >= programs * 15 else programs
    cuts = (programs - math.gcd(programs, tiles)) / tiles  # for each tile
    parts = 4 * (cuts + min(cuts, 1)) * len(q) * q.shape[1] * (options["VALUE_DIM"] + 1)
    return size(given["v_cache"]) if is_latent else 0, (readers - 1) * caches + cuts * size(q) + 2 * parts


def _mass(given, launches):
    weigh, q = launches[0], given["q"]
    readers = math.ceil(len(q) / len(given["prefix_lens"]) * weigh.options["GROUP"] / weigh.options["BLOCK_M"])
    parts = size([add_up.args[0] for add_up in launches[1:]])  # cleared, written and read
    return 0, (readers - 1) * size(given["k_cache"]) + (weigh.grid[2] - 1) * size(q, given["lse"]) + 3 * parts


def _planes(given, launches):
    attend, q, planes = launches[0], given["q"], given["planes"]
    read = size(planes[..., : (2 + 8 * given["bits"]) * q.shape[2] + 256])
    readers = math.ceil(len(q) / len(given["plane_table"]) * attend.options["GROUP"] / attend.options["BLOCK_M"])
    parts = sum(size(merge.args[:2]) for merge in launches[1:])
    splits = attend.args[attend.kernel.arg_names.index("splits")]
    return size(planes) - read, (readers - 1) * read + (splits - 1) * size(q) + 2 * parts


def _head(given, launches):
    summarise, select = launches
    row_tiles = math.ceil(len(given["weight"]) / summarise.options["BLOCK_N"])
    again = (summarise.grid[0] - 1) * size(given["weight"]) + (row_tiles - 1) * size(given["hidden"])
    # Every score is written, and only the best tiles' are read.
    return 0, again + size(select.args[0]) * (1 + 2 ** select.options["LEVELS"] / row_tiles)


def _scan(given, launches):
    *relate, last_launch = launches
    form, state = last_launch.options["FORM"], size(given["state"])
    blocks = math.ceil(form.rows.value / form.block_rows.value)
    vectors = size([given.get(name) for name in ("B", "C", "q", "k")])
    # Each head of a group reads its keys and queries for each block of rows.
    again = vectors * (form.group_size * blocks - 1) + (len(given["slots"]) - 1) * size(given.get("A"))
    if relate:  # it reads them too, and what it writes is read for each block, the pairs by each head of their group
        work = relate[0].args[3]
        sharing = form.heads.value // work.by_query.shape[1]
        again += vectors * form.group_size // sharing + size(work) * (1 + blocks)
        again += size(work.by_query) * blocks * (sharing - 1)
    else:  # each part of a tree's walk reads the state and A
        again += (last_launch.grid[2] - 1) * (state + len(given["slots"]) * size(given.get("A")))
    if not form.commits:
        return 0, again
    last = size([value for name, value in given.items() if name.startswith("last_")])
    on_path = last * len(PATH) * len(given["slots"]) / len(given["mask"])
    return last - on_path - state, again + state  # the state is written, and then read back


def _convolution(given, _):
    x, weight = given["x"], given["weight"]
    return 0, (weight.shape[1] - 1) * size(x) + (len(given["slots"]) - 1) * size(weight, given["bias"])


def _commit(given, launches):
    [launch] = launches
    nodes = {name: size(given[name]) for name in ("x", "dt", "B", "k", "v", "g", "beta") if name in given}
    share, [state] = len(PATH) * len(given["slots"]) / int(given["cu_nodes"][-1]), given["state"]
    if state.dim() == 3:  # a convolution whose path is longer than its history replaces the state unread
        return size(given["x"]) * (1 - share * state.shape[2] / len(PATH)), 0
    [keys] = given.get("B") or given["k"]
    again = share * size(keys) * (launch.grid[1] / keys.shape[1] - 1)
    return sum(nodes.values()) * (1 - share) - size(state), again + (len(given["slots"]) - 1) * size(given.get("A"))


def _reads(passes, launch, row):
    """A row that fits its cluster's shared memory is read once."""
    return 1 if launch.cluster * launch.shared > size(row) else passes


def _rows(passes):
    """For an op that needs some rows of the logits, and makes `passes` over each."""

    def model(given, launches):
        logits = given["logits"]
        needed = len(PATH) * (len(given["cu_nodes"]) - 1) if "cu_nodes" in given else len(logits)
        read = len(logits) if len(launches) == 2 else needed  # two launches decide every node
        return size(logits[needed:]), (_reads(passes, launches[0], logits[0]) * read - needed) * size(logits[0])

    return model


def _last_rows(given, launches):
    last = size(given["logits"][: len(given["cu_nodes"]) - 1])
    return size(given["logits"]) - last, (
        _reads(2, launches[-1], given["logits"][0]) - 1
    ) * last  # the peak, and a draw


def _loss_summaries(given, _):
    """Both rows are read for their peaks and again for their sums. tv reads them once more, and top_k the target."""
    both = size(given["logits"], given["target"])
    return 0, both + {"tv": both, "top_k": size(given["target"])}.get(given["kind"], 0)


def _block_tree(given, _):
    """Only the candidates' vectors are read. The sorted rows, of 8 bytes an entry, are written and read again."""
    requests, length, k = given["tokens"].shape
    rows = 1 + (length - 1) * k
    read = requests * (rows + length * k) * size(given["successors"][0])
    return size(given["predecessors"], given["successors"]) - read, 2 * 8 * requests * rows * k


def _moved_slots(given, _):
    slots = sum(node != place for place, node in enumerate(PATH)) * len(given["lengths"])
    return size(given["caches"]) - 2 * slots * size([cache[0, 0] for cache in given["caches"]]), 0


# Each gives how far the least is under the size of the arguments and results, and how far the kernels are over it.
MODELS = {
    "tree_attention": _attention,
    "attention_mass": _mass,
    "quantized_attention": _planes,
    "kv_quantize": lambda *_: (0, 0),
    "lm_head_topk": _head,
    "_loss_summaries": _loss_summaries,
    "_loss_slopes": lambda given, _: (-size(given["logits"]), 0),  # they are read, and then written
    **dict.fromkeys(["ssm_tree_scan", "delta_tree_scan", "ssm_commit_scan", "delta_commit_scan"], _scan),
    "conv_tree_scan": _convolution,
    **dict.fromkeys(["ssm_commit", "delta_commit", "conv_commit"], _commit),
    "verify": _rows(passes=2),  # with fixed drafts: the peak, and a draw
    "draw_children": _rows(passes=3),  # the peak, the mass, and the best
    "token_logprobs": _rows(passes=3),
    "token_stats": lambda given, _: (size(given["logits"]) // 2, 0),  # half of a binary tree is leaves
    "verify_relaxed": _last_rows,
    "block_tree": _block_tree,
    "kv_compact": _moved_slots,
    "gather_path": lambda given, _: (size(given["values"][given["path"].numel() :]), 0),
    **dict.fromkeys(
        ["tree_mask", "tree_select", "tree_grow", "tree_merge", "kv_append", "merge_attention"], lambda *_: (0, 0)
    ),
}


def traffic(call, results, launches):
    """The bytes moved, and the least possible."""
    unused, again = MODELS[call.op](call.arguments, launches)
    least = size(call.arguments, results) - unused
    return round(least + again), round(least)

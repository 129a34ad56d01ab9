"""What each program of tree_attention takes on, seen in Triton's interpreter as planned for an H100."""

import collections
from unittest import mock

import numpy
import torch
import triton.language as tl

from python_tests.backends import patching_once
from python_tests.ops.cases import bounds, ints
from specops._triton import attention_kernels
from specops._triton.attention import plan
from specops._triton.launching import Chip

H100 = Chip(90, 132, interpreted=True)

Piece = collections.namedtuple("Piece", "program tile keys steps")


def pieces(counts, prefixes, heads, mla=False, **options):
    """The launch for these chains, and each piece that its programs take. They only skip the loop over its keys."""
    found, open_keys = [], attention_kernels.open_keys

    def note(batch, piece, *args):
        reach, keys = open_keys(batch, piece, *args)
        numbers = tl.program_id(0), piece.request, piece.head, piece.tile, keys.steps
        program, *tile, steps = (each.handle.data.item() for each in numbers)
        length = keys.kept_end - keys.kept_start + keys.end - keys.start
        found.append(Piece(program, tuple(tile), length.handle.data.item(), steps))
        return reach, keys._replace(steps=keys.steps * 0)

    q = torch.empty(sum(counts), heads[0], 576 if mla else 128, dtype=torch.bfloat16)
    k_cache, v_cache = torch.empty(2, 1, 16, heads[1], q.shape[2], dtype=q.dtype)
    table = torch.empty(len(counts), (max(prefixes) + max(counts)) // 16 + 1, dtype=torch.int32)
    caches = k_cache, k_cache[..., :512] if mla else v_cache
    _, [launch, _] = plan(H100, q, *caches, table, ints(prefixes), bounds(counts), **options)
    idle = dict.fromkeys(["order_merge", "load_heads", "store_piece"], lambda *_: None)
    with (
        mock.patch.multiple(attention_kernels, open_keys=note, normalise=lambda *_: (None, None), **idle),
        numpy.errstate(all="ignore"),
        patching_once(),
    ):
        launch.run()
    return launch, found

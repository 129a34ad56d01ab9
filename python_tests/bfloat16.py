"""bfloat16 for Triton's interpreter, which by itself truncates to that type, and multiplies its bits as integers."""

import contextlib
from unittest import mock

import numpy
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

COMPARISONS = (numpy.less, numpy.less_equal, numpy.greater, numpy.greater_equal, numpy.equal, numpy.not_equal)


def is_bfloat16(value):
    return isinstance(value, TensorHandle) and value.dtype.scalar == tl.bfloat16


def widened(value):
    if not is_bfloat16(value):
        return value
    return TensorHandle((value.data.astype(numpy.uint32) << 16).view(numpy.float32), tl.float32)


def rounded(value):
    """To the nearest, and ties to even, as a GPU does."""
    stored = torch.from_numpy(value.data.astype(numpy.float32)).bfloat16()
    return TensorHandle(stored.view(torch.uint16).numpy(), tl.bfloat16)


def converting(method):
    def convert(builder, value, dtype, *rounding):
        if dtype.scalar != tl.bfloat16:
            return method(builder, widened(value), dtype, *rounding)
        if value.dtype.scalar == tl.float8e4nv:
            codes = torch.from_numpy(value.data.copy()).view(torch.float8_e4m3fn)
            return rounded(TensorHandle(codes.float().numpy(), tl.float32))
        if any("RTZ" in str(mode) for mode in rounding):
            return method(builder, value, dtype, *rounding)
        return rounded(widened(value))

    return convert


def computing(method, rounds=True):
    def compute(builder, *args):
        if not is_bfloat16(args[0]):
            return method(builder, *args)
        result = method(builder, *map(widened, args))
        return rounded(result) if rounds and args[-1] not in COMPARISONS else result

    return compute


@contextlib.contextmanager
def as_on_a_gpu():
    builder = InterpreterBuilder
    methods = {name: converting(getattr(builder, name)) for name in ("cast_impl", "create_fp_to_fp")}
    methods |= {name: computing(getattr(builder, name)) for name in ("unary_op", "binary_op", "create_fma")}
    with mock.patch.multiple(builder, **methods, create_dot=computing(builder.create_dot, rounds=False)):
        yield

"""`python -m python_tests.compilers.first_use <use> <folder>`: one use of a tracer, as the first in its process.

Each traces a single op, so it is that op's first call that needs the rules.
"""

import os
import sys
from pathlib import Path

import torch

import specops

CORNER = "specops.ops._compiler"
ROWS = torch.arange(1.0, 65).view(2, 2, 2, 8)
BATCH = torch.tensor([[1]]), torch.tensor([1]), torch.tensor([0, 2])


def append(keys, values):
    specops.kv_append(*ROWS, keys, values, *BATCH)


class Append(torch.nn.Module):
    def forward(self, both, rows, *batch):
        specops.kv_append(*rows, *both.unbind(1), *batch)
        return rows + 1


def pool():
    return torch.zeros(3, 2, 2, 4, 2, 8)  # layers of fused keys and values


def assert_writes_each_layer(write):
    for layer in (1, 0, 2):
        got, expected = pool(), pool()
        write(got[layer]), append(*expected[layer].unbind(1))
        assert torch.equal(got, expected), f"layer {layer} was misplaced"


def assert_traced_in_view(program):
    assert str(program.graph).count("_kv_append_in_view") == 2
    module = program.module()
    assert_writes_each_layer(lambda both: module(both, ROWS, *BATCH))


def exported():
    return torch.export.export(Append(), (pool()[1], ROWS, *BATCH))


def compile_with_aot_eager(folder):
    compiled = torch.compile(append, fullgraph=True, backend="aot_eager")
    assert_writes_each_layer(lambda both: compiled(*both.unbind(1)))


def compile_with_inductor(folder):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "cache")  # a graph from an earlier run would hide the tracing
    compiled = torch.compile(append, fullgraph=True, options={"cpp.vec_isa_ok": False})
    assert_writes_each_layer(lambda both: compiled(*both.unbind(1)))


def export_and_decompose(folder):
    assert_traced_in_view(exported().run_decompositions())


def load_and_decompose(folder):
    assert_traced_in_view(torch.export.load(folder / "plain.pt2").run_decompositions())


def load_decomposed(folder):
    assert_traced_in_view(torch.export.load(folder / "decomposed.pt2"))


def opcheck(folder):
    arguments = *ROWS, *(half.clone() for half in pool()[0].unbind(1)), *BATCH
    torch.library.opcheck(torch.ops.specops.kv_append.default, arguments, test_utils="test_aot_dispatch_dynamic")
    assert CORNER in sys.modules


def functionalize_in_one_pass(folder):
    """Here no fake kernel runs before the op is functionalized, and no second pass could mend the first."""
    from torch._subclasses.functional_tensor import dispatch_functionalize
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(dispatch_functionalize(Append()), tracing_mode="fake")(pool()[1], ROWS, *BATCH).graph
    assert str(graph).count("_kv_append_in_view") == 2


USES = [
    compile_with_aot_eager, compile_with_inductor, export_and_decompose, load_and_decompose, load_decomposed,
    opcheck, functionalize_in_one_pass,
]  # fmt: skip

if __name__ == "__main__":
    assert CORNER not in sys.modules
    globals()[sys.argv[1]](Path(sys.argv[2]))

"""The ops as torch sees them: opcheck, CUDA graphs, memory, and what importing them loads."""

import ctypes
import gc
import os
import subprocess
import sys

import pytest
import torch

import specops
from python_tests.backends import CPU_ONLY, ISAS
from python_tests.ops.cases import OPS, VOCABULARY, examples, ints
from specops import _library

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
PEAK = """
import re, torch, specops
def peak(): return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
torch.set_num_threads(2)
"""


def call_of(op, device="cpu", dtype=torch.float32, **sizes):
    overload = getattr(torch.ops.specops, op).default
    kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to(device), examples(dtype, **sizes)[op])
    args = tuple(kwargs.pop(argument.name) for argument in overload._schema.arguments if not argument.kwarg_only)
    return overload, args, kwargs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("op", OPS)
def test_opcheck(op, device):
    if op in CPU_ONLY and device == "cuda":
        with pytest.raises(ValueError, match="must be on the CPU"):
            getattr(specops, op)(*call_of(op, device)[1])
    else:
        assert set(torch.library.opcheck(*call_of(op, device, torch.bfloat16)).values()) == {"SUCCESS"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("op", [op for op in OPS if op not in CPU_ONLY])
def test_a_cuda_graph_replays_on_new_values(op):
    """With a real vocabulary, so that the sampling ops launch clusters."""
    leaves = torch.utils._pytree.tree_leaves
    overload, args, kwargs = call_of(op, "cuda", torch.bfloat16, vocabulary=VOCABULARY)
    overload(*args, **kwargs)  # compiles the Triton kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = overload(*args, **kwargs)
    for _ in range(3):
        _, new_args, new_kwargs = call_of(op, "cuda", torch.bfloat16, vocabulary=VOCABULARY)
        if op == "tree_mask":
            new_args[0][2] = 1
        pairs = zip(leaves((args, kwargs)), leaves((new_args, new_kwargs)), strict=True)
        pairs = [(old.copy_(new), new) for old, new in pairs if isinstance(old, torch.Tensor)]
        graph.replay()
        torch.testing.assert_close(replayed, overload(*new_args, **new_kwargs), rtol=0, atol=0)
        assert all(torch.equal(old, new) for old, new in pairs)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_tensors_on_two_devices_are_refused():
    with pytest.raises(ValueError, match="cu_nodes must be on cuda:0 like parents, got cpu"):
        specops.tree_mask(ints([-1]).cuda(), ints([0, 1]), 1)


def heap_bytes():
    class Usage(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    usage = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if usage is None:
        pytest.skip("counting the heap needs glibc's mallinfo2")
    usage.restype = Usage
    gc.collect()
    counts = usage().counts
    return counts[4] + counts[7]  # mapped, and in use


@pytest.mark.parametrize(
    ("op", "way"),
    [*((op, way) for op in OPS for way in ("run", "refused")), ("tree_attention", "only checked")],
)
def test_no_call_leaks(op, way):
    """A GPU runs the checks apart, before each Triton call."""

    def calls(count):
        for _ in range(count):
            # Fresh tensors, so that a reference kept to an argument shows too.
            fresh, named = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
            if way == "refused":
                doubles = torch.utils._pytree.tree_map(torch.Tensor.double, fresh[wrong])
                with pytest.raises(ValueError, match="must be"):
                    overload(*fresh[:wrong], doubles, *fresh[wrong + 1 :], **named)
            else:
                overload(*fresh, **named)

    overload, args, kwargs = call_of(op)
    if way == "only checked":
        overload = getattr(torch.ops.specops, f"_check_{op}").default
    wrong = int(isinstance(args[1], torch.Tensor))
    calls(300)
    before = heap_bytes()
    calls(2000)
    assert heap_bytes() - before < 2000 * 12  # the smallest allocation takes 32 bytes


def python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    return done.stdout.strip() or done.stderr


def measured(code):
    """What code that calls peak() prints. Left to itself, malloc keeps megabytes of freed buffers, as threads race."""
    return float(python(PEAK + code, MALLOC_MMAP_THRESHOLD_="65536"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_sampling_allocates_nothing_that_grows_with_the_logits():
    code = """
def call(rows):
    ones, requests = torch.ones(rows // 4), torch.arange(rows // 4)
    cu_nodes, zeros = torch.arange(rows // 4 + 1) * 4, torch.zeros(rows).long()
    options = dict(
        temperature=ones, top_k=requests * 900, top_p=ones * 0.9, allowed=allowed[:rows], repetition_penalty=ones * 2,
        frequency_penalty=ones, output_counts=columns.expand(len(ones), -1), min_tokens=requests,
        stop_tokens=requests[:, None], bias_tokens=requests[:, None], bias_values=ones[:, None],
    )
    for rule, drafts in (("token", "draft_probs"), ("traversal", "draft_logits"), ("kseq", "draft_logits")):
        results = specops.verify(
            logits[:rows], zeros, torch.arange(rows) % 4 - 1, cu_nodes, 4, seeds=requests, positions=requests,
            drawn="with_replacement", rule=rule, **options, **{drafts: logits[:rows]}, draft_columns=columns,
        )
    specops.token_logprobs(logits[:rows], cu_nodes, *results[:3], 5, **options)
    specops.draw_children(logits[:rows], 5, temperature=zeros + 1.0, seeds=zeros, positions=zeros, depths=zeros)
columns, allowed = torch.arange(128256), torch.full((512, 4008), -1).int()
logits = torch.empty(512, 128256, dtype=torch.bfloat16).uniform_()
call(64)  # enough requests that both threads set up their scratch
before = peak()
call(512)
print((peak() - before) / logits.nbytes)
"""
    assert measured(code) < 0.04


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_heads_workspace_grows_with_neither_the_queries_nor_the_rows():
    code = """
hidden, weight = torch.randn(4096, 8), torch.randn(32768, 8).bfloat16()
specops.lm_head_topk(hidden[:100], weight[:4096], 1)
before = peak()
specops.lm_head_topk(hidden, weight, 1)
print(peak() - before)
"""
    assert measured(code) < 16 << 20  # the logits would take 512 MB, and all the queries' partial results 38


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_scan_keeps_a_state_for_each_node():
    code = """
def scan(nodes):
    state, slots, cu_nodes = torch.ones(1, 2, 64, 256), torch.tensor([0]), torch.tensor([0, nodes])
    mask, _ = specops.tree_mask((torch.arange(nodes) - 1) // 2, cu_nodes, nodes)
    x, keys, gates = (torch.full(shape, 0.01).expand(nodes, *shape) for shape in [(2, 64), (1, 256), (2,)])
    specops.ssm_tree_scan(state, slots, x, gates, -gates[0], keys, keys, cu_nodes, mask)
    specops.delta_tree_scan(state, slots, keys, keys, x, -gates, gates, cu_nodes, mask)
scan(4)
before = peak()
scan(256), scan(4096)
print(peak() - before)
"""
    assert measured(code) < 16 << 20  # the nodes' states would take 512 MB, and the mask and an output take 4


def test_importing_loads_only_torch():
    code = (
        "import sys, specops; print({'triton', 'transformers', 'specops.decoding', 'specops._host'} & {*sys.modules})"
    )
    assert python(code) == "set()"


def test_the_op_library_is_free_of_python():
    symbols = subprocess.run(["nm", "-u", _library.PATH], capture_output=True, text=True, check=True).stdout
    assert "aoti_torch_" in symbols
    symbols = symbols.replace("w PyExc_ValueError", "")  # weak: it loads without it
    assert not [line for line in symbols.splitlines() if " Py" in line or "_ZN3c10" in line or "_ZN2at" in line]


def test_the_instruction_set_can_be_forced_but_not_invented():
    code = (
        "import torch, specops; specops.linear(torch.ones(1), torch.ones(1, 1)); print(specops._library.active_isa())"
    )
    weakest = next(filter(_library.force_isa, ISAS))
    _library.force_isa("")
    assert python(code, SPECOPS_ISA=weakest) == weakest
    assert "SPECOPS_ISA must be one that this CPU and build have" in python(code, SPECOPS_ISA="mmx")

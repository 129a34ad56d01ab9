"""A valid call of every op in the table, internal ones included, and ways to spoil one tensor of it."""

import torch
from torch.utils._pytree import tree_leaves

from python_tests.ops import loss_cases
from python_tests.ops.cases import examples, ints
from specops._library import ops
from specops.ops._table import OPS

FORMS = [form for op in OPS for form in (op, f"{op}_out") if hasattr(ops, form)]


def internal_examples():
    def ones(**shapes):
        return {name: torch.ones(shape) for name, shape in shapes.items()}

    loss = loss_cases.example(kind="top_k")
    rows = dict(logits=torch.randn(3, 9), target=torch.randn(3, 9), kind="tv", k=3, temperature=1.0)
    layer = dict(x=torch.ones(3, 8), norm=torch.ones(8), eps=1e-6)
    summary = ops._loss_forward(**loss, with_slope=False)[1]
    return {
        "_invariant_attention": examples()["tree_attention"],
        "_build_tree_kernel_efficient": dict(
            parent_list=ints([[-1, 0]]), selected_index=ints([[0, 1]]), verified_seq_len=ints([1]), topk=1, depth=2,
            draft_token_num=3, tree_mask_mode=0, tree_mask=torch.ones(12, dtype=torch.bool), positions=ints([0] * 3),
            **{f"retrive_{name}": ints([[0] * 3]) for name in ("index", "next_token", "next_sibling")},
        ),
        "_from_siblings": dict(first_child=ints([[1, -1]]), next_sibling=ints([[-1, -1]])),
        "_sglang_results": dict(tokens=ints([[4, 5]]), path=ints([[0, 1]]), lengths=ints([2]), nodes=3),
        "_vllm_chains": dict(cu_num_logits=ints([0, 2]), pos=ints([7, 8])),
        "_vllm_results": dict(tokens=ints([[4, -1]]), lengths=ints([1]), status=ints([0])),
        "distill_loss": loss,
        "_loss_forward": loss | dict(with_slope=True),
        "_loss_backward": loss | dict(summary=summary, upstream=torch.ones(3), of_weight=True, of_bias=True),
        "_loss_summaries": rows,
        "_loss_slopes": rows | dict(summary=ops._loss_summaries(**rows), first=0, upstream=torch.ones(3)),
        "_before_attention": layer | ones(
            cos=(3, 4), sin=(3, 4), query=(8, 8), key=(4, 8), value=(4, 8), query_bias=8, key_bias=4, value_bias=4,
            query_norm=4, key_norm=4,
        ),
        "_after_attention": layer | ones(attended=(3, 2, 4), output=(8, 8), gate=(6, 8), up=(6, 8), down=(8, 6)),
        "_experts_after_attention": layer | dict(choices=2, renormalize=True, scale=0.5) | ones(
            attended=(3, 2, 4), output=(8, 8), router=(4, 8), gate_up=(4, 12, 8), down=(4, 8, 6),
        ),
    }  # fmt: skip


def call_of(form):
    """The op's name, and the arguments by name."""
    op = form.removesuffix("_out")
    arguments = (examples() | internal_examples())[op]
    if form != op:
        arguments["out"] = tree_leaves(getattr(ops, op)(**arguments))
    return op, arguments


def tensor_arguments(form):
    """The schema's, each with whether it is a list."""
    types = {each.name: str(each.type) for each in getattr(ops, form).default._schema.arguments}
    return {name: "List" in kind for name, kind in types.items() if "Tensor" in kind}


def with_each_tensor_replaced(form, arguments, replace):
    """Each tensor's name, and the call with `replace(tensor)` in its place. One that the call omits is made up."""
    for name, is_list in tensor_arguments(form).items():
        value = arguments.get(name)
        if not is_list:
            yield name, arguments | {name: replace(torch.ones(2) if value is None else value)}
            continue
        tensors = value or [torch.ones(2)]
        for at, tensor in enumerate(tensors):
            yield f"{name}[{at}]", arguments | {name: [*tensors[:at], replace(tensor), *tensors[at + 1 :]]}

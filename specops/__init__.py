"""Fused, exact kernels for speculative decoding. Importing this package registers `torch.ops.specops.*`."""

import importlib
from typing import TYPE_CHECKING, Any

from specops import quantized, reference, sparse, testing
from specops._version import VERSION
from specops.blocks import block_tree_mask
from specops.gaussian import verify_gaussian
from specops.grammar import grammar_mask
from specops.ops.attention import merge_attention, tree_attention
from specops.ops.candidates import block_tree, tree_grow, tree_merge, tree_select
from specops.ops.conv import conv_commit, conv_tree_scan
from specops.ops.delta import delta_commit, delta_commit_scan, delta_tree_scan
from specops.ops.experts import expert_linear
from specops.ops.kv_cache import kv_append, kv_compact
from specops.ops.linear import linear
from specops.ops.lm_head import lm_head_topk
from specops.ops.loss import distill_loss
from specops.ops.mass import attention_mass
from specops.ops.quantized import kv_quantize, quantized_attention
from specops.ops.relaxed import token_stats, verify_relaxed
from specops.ops.sampling import draw_children, token_logprobs
from specops.ops.ssm import ssm_commit, ssm_commit_scan, ssm_tree_scan
from specops.ops.tree import gather_path, tree_mask
from specops.ops.verify import verify
from specops.ops.warm_up import warm_up
from specops.ops.weights import quantize_weight
from specops.vocab import load_vocab

if TYPE_CHECKING:
    from specops.adapters.transformers import generate
    from specops.decoding import Decoder, Generation, Stats, measure_drafter, plan_tree
    from specops.drafters import Drafter, LookupDrafter, ModelDrafter, load_drafter
    from specops.runtime import (
        Conversation,
        Draft,
        Request,
        Sampler,
        SamplingParams,
        Session,
        Trees,
        pack_trees,
        quantize_model,
        speculative_step,
    )

__version__ = VERSION

__all__ = [
    "Conversation",
    "Decoder",
    "Draft",
    "Drafter",
    "Generation",
    "LookupDrafter",
    "ModelDrafter",
    "Request",
    "Sampler",
    "SamplingParams",
    "Session",
    "Stats",
    "Trees",
    "attention_mass",
    "block_tree",
    "block_tree_mask",
    "conv_commit",
    "conv_tree_scan",
    "delta_commit",
    "delta_commit_scan",
    "delta_tree_scan",
    "distill_loss",
    "draw_children",
    "expert_linear",
    "gather_path",
    "generate",
    "grammar_mask",
    "kv_append",
    "kv_compact",
    "kv_quantize",
    "linear",
    "lm_head_topk",
    "load_drafter",
    "load_vocab",
    "measure_drafter",
    "merge_attention",
    "pack_trees",
    "plan_tree",
    "quantize_model",
    "quantize_weight",
    "quantized",
    "quantized_attention",
    "reference",
    "sparse",
    "speculative_step",
    "ssm_commit",
    "ssm_commit_scan",
    "ssm_tree_scan",
    "testing",
    "token_logprobs",
    "token_stats",
    "tree_attention",
    "tree_grow",
    "tree_mask",
    "tree_merge",
    "tree_select",
    "verify",
    "verify_gaussian",
    "verify_relaxed",
    "warm_up",
]


def __getattr__(name: str) -> Any:
    # An engine that wants one op does not load the runtime.
    if name in (
        "adapters",
        "comparison",
        "controllers",
        "distributed",
        "drafters",
        "dream",
        "pipeline",
        "relaxed",
        "rollouts",
        "runtime",
    ):
        return importlib.import_module(f"specops.{name}")
    for package in ("runtime", "drafters", "decoding", "adapters.transformers") if name in __all__ else ():
        if name in (module := importlib.import_module(f"specops.{package}")).__all__:
            return getattr(module, name)
    raise AttributeError(f"module 'specops' has no attribute {name!r}")

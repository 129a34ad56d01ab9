"""Writes a drafter as `speculators` does, which is what vLLM and SGLang read."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from specops._files import replacing
from specops.runtime.architecture import context_length
from specops.training.dspark.answers import WINDOW
from specops.training.dspark.network import EPSILON, HEAD_DIM, MLP_RATIO, ROTARY_BASE, Network
from specops.training.files import CONFIG, WEIGHTS

SPECULATORS_VERSION = "0.9.0"  # whose format this is
MOST_POSITIONS = 2**20  # for a target that states no limit. The engines keep a rotation for each


def save_drafter(
    folder: Path,
    network: Network,
    target: Any,
    name: str,
    target_layers: Sequence[int],
    block_size: int,
    mask_token: int,
) -> None:
    from safetensors.torch import save

    (vocabulary, size), layers = network.embeddings.shape, len(network.layers)
    tensors = {key: each.to("cpu", torch.bfloat16).contiguous() for key, each in network.published().items()}
    config = {
        "architectures": ["DSparkDraftModel"],
        "speculators_model_type": "dspark",
        "speculators_version": SPECULATORS_VERSION,
        "speculators_config": {
            "algorithm": "dspark",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": block_size}],
            "verifier": {"name_or_path": name, "architectures": [type(target).__name__]},
        },
        "dtype": "bfloat16",
        "aux_hidden_state_layer_ids": [*target_layers],
        "block_size": block_size,
        "sample_from_anchor": True,
        "mask_token_id": mask_token,
        "draft_vocab_size": vocabulary,
        "markov_rank": len(tensors["markov_head.markov_w1.weight"][0]),
        "markov_head_type": "vanilla",
        "enable_confidence_head": False,
        "confidence_head_with_markov": False,
        "sliding_window_non_causal": False,
        "transformer_layer_config": {
            "model_type": "qwen3",
            "vocab_size": vocabulary,
            "hidden_size": size,
            "intermediate_size": MLP_RATIO * size,
            "hidden_act": "silu",
            "num_hidden_layers": layers,
            "num_attention_heads": network.heads,
            "num_key_value_heads": network.heads,
            "head_dim": HEAD_DIM,
            "attention_bias": True,
            "rms_norm_eps": EPSILON,
            "max_position_embeddings": min(context_length(target.config), MOST_POSITIONS),
            "rope_parameters": {"rope_type": "default", "rope_theta": ROTARY_BASE},
            "layer_types": ["sliding_attention"] * layers,
            "use_sliding_window": True,
            "sliding_window": WINDOW,
        },
    }
    with replacing(folder / CONFIG) as file:
        file.write(f"{json.dumps(config, indent=2)}\n".encode())
    with replacing(folder / WEIGHTS) as file:
        file.write(save(tensors, {"format": "pt"}))

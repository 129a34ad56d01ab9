"""The block drafters' configs, put in the terms of `speculators`, and what each layer attends to."""

from typing import Any, NamedTuple

from specops.drafters.published.checkpoint import Checkpoint

# The plain formats, by their `architectures`. Others that have "DSpark" in their names have other layers.
ARCHITECTURES = {
    "DFlashDraftModel": "dflash",
    "DFlash2DraftModel": "dflash2",
    "Qwen3DSparkModel": "dspark",
}
DEFAULTS: dict[str, dict[str, Any]] = {  # of `speculators`
    "dflash": {},
    "dflash2": {
        "sliding_window_non_causal": True,
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
    },
    "dspark": {"sample_from_anchor": True, "markov_rank": 256},
}
ALIASES = {
    "fc.weight": "encoder.fc.weight",
    "hidden_norm.weight": "encoder.output_norm_enc.weight",
    "candidate_selector.predecessor_codebook": "candidate_selector.predecessor_codebook.weight",
    "candidate_selector.successor_codebook": "candidate_selector.successor_codebook.weight",
}


class Reach(NamedTuple):
    """The keys that a layer's rows see."""

    is_causal: bool  # within the block
    windows: list[int] | None  # for each row of the block, how many of its last keys


def normalise(checkpoint: Checkpoint, kind: str) -> None:
    """Fills in the defaults, and checks the target. Then `aux_hidden_state_layer_ids` index `hidden_states`."""
    config = checkpoint.config
    if "speculators_model_type" in config:
        checkpoint.config = {"block_size": 8} | DEFAULTS[kind] | config
        layers = checkpoint.target_layers(checkpoint.setting("aux_hidden_state_layer_ids"))
    else:
        if not isinstance(nested := checkpoint.setting("dflash_config", {}), dict):
            raise checkpoint.refusal(f"its dflash_config must be a JSON object, got {nested!r:.80}")
        checkpoint.config = {"block_size": 16, "sample_from_anchor": kind == "dspark"} | config | nested
        ids = checkpoint.setting("target_layer_ids", None)
        layers = checkpoint.target_layers(_spread_layers(checkpoint) if ids is None else ids, offset=1)
    own = checkpoint.layer_config
    depth = checkpoint.setting("num_target_layers", None)
    checkpoint.check_target(hidden_size=own.hidden_size, vocab_size=own.vocab_size, num_hidden_layers=depth)
    checkpoint.config["aux_hidden_state_layer_ids"], checkpoint.aliases = layers, ALIASES


def _spread_layers(checkpoint: Checkpoint) -> list[int]:
    """DFlash's default: as many as it has layers, evenly from the target's second to its third last."""
    depth, count = checkpoint.number("num_target_layers"), checkpoint.layer_config.num_hidden_layers
    return [round(1 + index * (depth - 4) / (count - 1)) for index in range(count)] if count > 1 else [depth // 2]


def reaches(checkpoint: Checkpoint, block: int) -> list[Reach]:
    config = checkpoint.layer_config
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise checkpoint.refusal(f"it has layers of the type {min(others)!r}")
    return [_reach(checkpoint, block, kind == "sliding_attention") for kind in kinds]


def _reach(checkpoint: Checkpoint, block: int, is_sliding: bool) -> Reach:
    window = getattr(checkpoint.layer_config, "sliding_window", None) if is_sliding else None
    if window is not None and window < block:
        raise checkpoint.refusal(f"its sliding_window, {window}, is shorter than its block of {block}")
    if "speculators_model_type" in checkpoint.config:  # its window is counted back from the block, not from the row
        is_causal = bool(window) and not checkpoint.setting("sliding_window_non_causal", False)
        back = [row + 1 for row in range(block)]
    elif checkpoint.layer_config.model_type == "muse_glimmer_assistant":
        is_causal, back = False, [1] * block
    else:
        is_causal, back = checkpoint.setting("is_causal", checkpoint.setting("causal", is_sliding)), [0] * block
    if not window:
        return Reach(is_causal, None)
    return Reach(is_causal, [window + back[row] + (0 if is_causal else block - 1 - row) for row in range(block)])

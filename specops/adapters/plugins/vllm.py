"""`verify` on the raw logits, in the place of vLLM's float32 copy, penalties, filters and rejection sampler."""

import functools
from typing import Any

from torch import Tensor
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from specops.adapters._vllm_chains import verify_chains
from specops.adapters.plugins import VLLM
from specops.adapters.plugins._plugin import decline_if


def install() -> None:
    VLLM.check_platform(current_platform)
    call, original = VLLM.in_place_of(RejectionSampler, "_verify", _verify), RejectionSampler._verify
    RejectionSampler._verify = functools.wraps(original)(lambda *args, **kwargs: call(original, *args, **kwargs))
    VLLM.announce("the penalties, filters and rejection sampler of RejectionSampler._verify")


def _verify(
    self: Any,
    logits: Tensor,
    draft_logits: Any,
    draft_sampled: Tensor,
    pos: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    idx_mapping_np: Any,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    seq_lens_upper_bound_np: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    sampler, states = self.sampler, self.sampler.sampling_states
    decline_if(
        synthetic_acceptance=self.synthetic_conditional_rates is not None,
        FLy=self.fly_window_size,
        a_watermark_or_a_custom_sampler=type(sampler) is not Sampler,
        float64_noise=sampler.use_fp64_gumbel,
        trace_replay=sampler.trace_replay_state is not None,
        sampling_masks=sampler.return_sampling_mask,
        processed_logprobs=sampler.logprobs_mode in PROCESSED_LOGPROBS_MODES,
    )
    controls = _controls(sampler, idx_mapping_np) if sampler.may_mask_logits[idx_mapping_np].any() else {}
    sampled, num_sampled = verify_chains(
        logits, draft_logits, draft_sampled, cu_num_logits, pos, idx_mapping, expanded_idx_mapping, expanded_local_pos,
        self.num_speculative_steps, self.use_block_verification, states.draft_temperature.gpu,
        temperature=states.temperature.gpu, seeds=states.seeds.gpu, **controls,
    )  # fmt: skip
    return logits, sampled, num_sampled


def _controls(sampler: Any, slots: Any) -> dict[str, Any]:
    """vLLM keeps them by slot, as `verify` reads them. The host's copies say which ones this batch uses."""
    (bias, penalties, bad_words, *custom), thinking = sampler.logits_processors, sampler.thinking_budget_state
    decline_if(
        logit_bias_or_allowed_token_ids_or_min_tokens=bias.use_logit_bias[slots].any(),
        bad_words=bad_words.num_bad_words.np[slots].any(),
        a_thinking_budget=thinking.enabled and thinking.use_thinking_budget[slots].any(),
        custom_logits_processors=custom,
    )
    controls: dict[str, Any] = {"filter_order": "vllm"}
    for name, off in {"top_k": sampler.sampling_states.vocab_size, "top_p": 1, "min_p": 0}.items():
        if ((values := getattr(sampler.sampling_states, name)).np[slots] != off).any():
            controls[name] = values.gpu
    if penalties.use_penalty[slots].any():
        for name in ("repetition_penalty", "frequency_penalty", "presence_penalty"):
            controls[name] = getattr(penalties, name).gpu
        controls |= {"output_counts": penalties.output_bin_counts, "prompt_mask": penalties.prompt_bin_mask}
    return controls

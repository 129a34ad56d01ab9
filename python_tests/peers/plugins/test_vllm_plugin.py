"""vLLM's own loader and `RejectionSampler`, called as its model runner calls it, with the plugin off and on.

Stand-ins: its CPU platform, its unpinned buffers and its top-k and top-p in PyTorch; Triton's interpreter; and plain
objects for its configs.
"""

import contextlib
import dataclasses
import importlib.metadata
import logging
import os
from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
import torch

import _specops_plugins
import specops
from python_tests.peers import loader
from python_tests.peers.plugins.measuring import LLAMA_VOCABULARY, Launches, assert_follow
from python_tests.peers.test_vllm import log1p
from specops.adapters.plugins import VLLM

STEPS, VOCABULARY, PROMPT = 3, 12, [1, 2, 3, 4]
SAMPLED = [
    {},  # its default
    dict(temperature=0.7, top_k=5, top_p=0.8),
    dict(temperature=2.0, min_p=0.4, top_p=0.6),  # where the order of the filters matters
    dict(repetition_penalty=1.5, frequency_penalty=0.4, presence_penalty=0.3),
]


@pytest.fixture(scope="module")
def vllm(installed_peers):
    with mock.patch.dict(os.environ, VLLM_TARGET_DEVICE="cpu", CUDA_VISIBLE_DEVICES="", SPECOPS_PLUGIN=""):
        from vllm import plugins
        from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
        from vllm.v1.worker.gpu import buffer_utils
        from vllm.v1.worker.gpu.sample import gumbel, states
        from vllm.v1.worker.gpu.spec_decode import rejection_sampler, rejection_sampler_utils

        kind = rejection_sampler.RejectionSampler
        own = kind._verify
        plugins.load_general_plugins()
        assert kind._verify is own
        os.environ["SPECOPS_PLUGIN"], plugins.plugins_loaded = "1", False
        with mock.patch.object(logging.getLogger("vllm.specops"), "handle") as handle:
            plugins.load_general_plugins()
        gumbel.tldevice = rejection_sampler_utils.tldevice = SimpleNamespace(log1p=log1p)
        buffer_utils.UvaBuffer, states.apply_top_k_top_p = buffer_utils.NonUvaBuffer, apply_top_k_top_p_pytorch
        lines = [call.args[0].getMessage() for call in handle.call_args_list]
        yield SimpleNamespace(kind=kind, own=own, lines=lines, off=lambda: mock.patch.object(kind, "_verify", own))


class Step:
    """A worker's state, and a batch of chains. Requests take `options` in turn, and those alike share their logits."""

    def __init__(self, options, copies=1, method="standard", drawn=False, vocabulary=VOCABULARY, scale=None, **config):
        from vllm.sampling_params import SamplingParams
        from vllm.v1.worker.gpu.input_batch import InputBatch
        from vllm.v1.worker.gpu.sample.sampler import Sampler
        from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
        from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
        from vllm.v1.worker.gpu.states import RequestState

        torch.manual_seed(0), numpy.random.seed(0)
        kinds, count, cpu = len(options), len(options) * copies, torch.device("cpu")
        spec = SimpleNamespace(
            num_speculative_tokens=STEPS, rejection_sample_method=method, enable_adaptive_verification=False,
            draft_temperature_scale=scale, fly_entropy_threshold=0.3, fly_entropy_top_k=3, fly_window_size=None,
            synthetic_acceptance_rates=[0.9, 0.5, 0.2],
        )  # fmt: skip
        states = RequestState(count, 32, 32, STEPS, vocabulary, cpu)
        engine = SimpleNamespace(speculative_config=spec, reasoning_config=None)
        self.sampler = Sampler(engine, count, vocabulary, cpu, states, num_speculative_tokens=STEPS + 1, **config)
        for request in range(count):
            states.add_request(str(request), 2, PROMPT, 3, 20)
            self.sampler.add_request(states.req_id_to_index[str(request)], SamplingParams(**options[request % kinds]))
        states.apply_staged_writes(), self.sampler.apply_staged_writes()
        self.rejection_sampler = RejectionSampler(self.sampler, spec, cpu)

        slots = torch.tensor([states.req_id_to_index[str(request)] for request in range(count)], dtype=torch.int32)
        logits = (2 * torch.randn(kinds, STEPS + 1, vocabulary)).repeat(copies, 1, 1)
        drafter = logits[:, :STEPS] + torch.randn(kinds, STEPS, vocabulary).repeat(copies, 1, 1)
        drafts, self.cache = drafter.argmax(2), None
        if drawn:
            self.cache = DraftLogitsCache(count, STEPS, vocabulary, dtype=torch.float32, fill=0, device=cpu)
            self.cache.values[slots] = drafter
            temperatures = self.sampler.sampling_states.draft_temperature.gpu[slots][:, None, None]
            drafts = (drafter - temperatures * torch.empty_like(drafter).exponential_().log()).argmax(2)
        tokens = torch.cat([torch.full((count, 1), PROMPT[-1]), drafts], 1)
        sizes = STEPS + 1 - (torch.arange(count) % kinds % 3 == 1).int()  # ragged
        is_row = torch.arange(STEPS + 1) < sizes[:, None]
        owners, local = is_row.nonzero().T
        self.logits, self.bounds = logits[is_row], torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).int()
        self.first_rows = self.bounds[torch.arange(count) % kinds]  # of the first request that is alike
        fields = dict(
            num_reqs=count, idx_mapping=slots, idx_mapping_np=slots.numpy(), expanded_idx_mapping=slots[owners],
            expanded_local_pos=local.int(), seq_lens=4 + sizes, seq_lens_cpu_upper_bound=4 + sizes,
            input_ids=tokens[is_row].int(), positions=4 + local, logits_indices=torch.arange(len(local)),
            cu_num_logits=self.bounds, cu_num_logits_np=self.bounds.numpy(),
        )  # fmt: skip
        self.batch = InputBatch(**{each.name: None for each in dataclasses.fields(InputBatch)} | fields)

    def __call__(self):
        return self.rejection_sampler(self.logits, self.batch, self.cache)

    def tokens(self):
        output = self()
        return output.sampled_token_ids.where(torch.arange(STEPS + 1) < output.num_sampled[:, None], -1)

    def processed_logits(self):
        """By vLLM's own penalties and filters."""
        batch = self.batch
        rows = batch.positions, batch.input_ids, batch.expanded_local_pos, batch.seq_lens.numpy()
        slots = batch.expanded_idx_mapping, batch.idx_mapping, batch.idx_mapping_np
        return self.sampler.apply_sampling_params(self.logits, *slots, *rows)


@contextlib.contextmanager
def counted(reason):
    VLLM.calls["_verify"].clear()
    yield
    assert VLLM.calls["_verify"] == {reason: 1}


def test_one_line_says_what_is_replaced(vllm):
    assert len(vllm.lines) == 1 and "RejectionSampler._verify in vLLM 0.36" in vllm.lines[0]


@pytest.mark.parametrize(("method", "drawn"), [("standard", False), ("block", True)])
def test_greedy_tokens_and_logprobs_are_the_same(method, drawn, vllm):
    options = [each | dict(temperature=0, logprobs=2) for each in SAMPLED * 6]
    step = Step(options, method=method, drawn=drawn)
    with vllm.off():
        theirs, logprobs = step.tokens(), step().logprobs_tensors
    with counted("specops"):
        assert torch.equal(step.tokens(), theirs)
    assert set((theirs >= 0).sum(1).tolist()) == {1, 2, 3, 4}
    torch.testing.assert_close(step().logprobs_tensors[:3], logprobs[:3])


def test_raw_logits_give_the_tokens_of_those_that_vllm_has_processed(vllm):
    step = Step(SAMPLED * 10)
    batch, seeds = step.batch, step.sampler.sampling_states.seeds.gpu
    expected, *_ = specops.verify(
        step.processed_logits(), batch.input_ids, batch.expanded_local_pos - 1, step.bounds, STEPS + 1,
        temperature=torch.ones(40), seeds=seeds[batch.idx_mapping], positions=torch.full((40,), 4),
    )  # fmt: skip
    with counted("specops"):
        assert torch.equal(step.tokens(), expected)


@pytest.mark.parametrize("is_on", [False, True], ids=["off", "on"])
@pytest.mark.parametrize(
    ("method", "drawn", "scale"), [("standard", False, None), ("standard", True, 0.3), ("block", True, None)]
)
def test_samples_follow_vllms_distribution(method, drawn, scale, is_on, vllm):
    options = SAMPLED[:3] if drawn else SAMPLED  # with drawn drafts, penalties would differ among the copies
    probs = Step(options).processed_logits().softmax(1)
    step = Step(options, 400 if is_on else 20, method, drawn, scale=scale)
    with counted("specops") if is_on else vllm.off():
        tokens = step.tokens()[:, : 1 if method == "block" else None]  # a block's length depends on later tokens
    requests, depths = (tokens >= 0).nonzero().T
    assert_follow(probs, step.first_rows[requests] + depths, tokens[requests, depths])


@pytest.mark.parametrize(
    ("reason", "option", "config"),
    [
        ("logit bias or allowed token ids or min tokens", dict(logit_bias={3: 5.0}), {}),
        ("processed logprobs", dict(logprobs=1), dict(logprobs_mode="processed_logprobs")),
        ("synthetic acceptance", {}, dict(method="synthetic")),
    ],
)
def test_an_option_that_we_lack_goes_to_vllm_and_is_counted(reason, option, config, vllm):
    step = Step([SAMPLED[1], option], **config)
    with vllm.off():
        theirs = step.tokens()
    with counted(reason):
        assert torch.equal(step.tokens(), theirs)


def test_another_release_or_signature_is_refused_at_start_up(vllm):
    with (
        mock.patch.object(importlib.metadata, "version", return_value="0.37.0"),
        pytest.raises(RuntimeError, match=r"written for 0\.36, and this is 0\.37\.0"),
    ):
        _specops_plugins.vllm()
    with (
        mock.patch.object(vllm.kind, "_verify", lambda self, logits, more: None),
        pytest.raises(RuntimeError, match=r"its _verify takes \(self, logits, more\), where we expect"),
    ):
        _specops_plugins.vllm()


@pytest.mark.parametrize(
    ("row", "option"),
    [
        ("greedy", dict(temperature=0)),
        ("temperature 1, the default", {}),
        ("temperature 0.7, top-k and top-p", dict(temperature=0.7, top_k=50, top_p=0.9)),
    ],
)
def test_the_manual_has_the_launches_and_bytes(row, option, vllm):
    from vllm.v1.worker.gpu.sample import states

    step, counts = Step([option], 32, vocabulary=LLAMA_VOCABULARY), [Launches(), Launches()]
    step.logits = step.logits.bfloat16()
    for launches, switch in zip(counts, [vllm.off(), counted("specops")], strict=True):
        filters = launches.kernel("top_k_top_p", lambda logits, *_: logits)  # its GPU kernel, which works in place
        with switch, mock.patch.object(states, "apply_top_k_top_p", filters), launches.counting():
            step()
    assert counts[1].names.count("specops::verify") == 1
    assert f"| {row} | {counts[0]} | {counts[1]} |" in (loader.HERE.parents[1] / "docs/engines/vllm.md").read_text()

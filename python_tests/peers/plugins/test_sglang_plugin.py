"""SGLang's own loader, and the two functions with which its workers build and verify trees, with the plugin off and on.

It takes its CUDA branches. Stand-ins: its CUDA builder and greedy verifier, compiled for the host; its own Triton ports
of its sampler and of FlashInfer's filters; and mocks of the platform, the worker, the process group and torchvision.
"""

import contextlib
import functools
import importlib.machinery
import importlib.metadata
import logging
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import specops
from python_tests.adapters import sglang_cases as cases
from python_tests.decoding.models import tiny
from python_tests.peers import loader
from python_tests.peers.plugins.measuring import LLAMA_VOCABULARY, Launches, assert_follow
from python_tests.peers.test_sglang import cuda_source  # noqa: F401
from python_tests.training.networks import saved_at_random
from specops.adapters.plugins import SGLANG

VOCABULARY, ALL = 12, 1 << 30
GREEDY, DEFAULT = (1.0, 1, 1.0, 0.0), (1.0, ALL, 1.0, 0.0)  # temperature, top-k, top-p and min-p
SAMPLED = [DEFAULT, (0.7, 5, 0.8, 0.0), (2.0, 3, 0.6, 0.2), GREEDY]  # in the third, the order of the filters matters
CHAIN, TREE = (1, 3, 4), (4, 5, 8)  # top-k, steps and nodes: its defaults for most models, and for Llama


class NoTorchvision:
    """It must be built for the very torch, and only SGLang's image models use it."""

    def find_spec(self, name, *_):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.startswith("torchvision") else None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def once_a_row(renorm):
    """The interpreter is slow, and the tests repeat their rows."""
    row_of = functools.cache(lambda probs, bound: renorm(torch.tensor([probs]), torch.tensor([bound])))
    return lambda probs, bounds: torch.cat([*map(row_of, map(tuple, probs.tolist()), bounds.tolist())])


def load_plugins(switch):
    from sglang.srt import plugins

    with (
        mock.patch.dict(os.environ, SPECOPS_PLUGIN=switch),
        mock.patch.object(plugins, "_plugins_loaded", False),
        mock.patch.object(SGLANG, "check_platform"),
    ):
        plugins.load_plugins()


@pytest.fixture(scope="module")
def sglang(installed_peers, cuda_source):  # noqa: F811
    import transformers  # noqa: F401  # or it would take the mock for torchvision

    sys.meta_path.append(NoTorchvision())
    from sglang.srt import plugins

    load_plugins("")
    assert not plugins.HookRegistry._hooks
    with mock.patch.object(logging.getLogger("sglang.specops"), "handle") as handle:
        load_plugins("1")  # before SGLang has imported what is replaced, as in its own processes

    from sglang.kernels.ops.sampling import renorm_triton
    from sglang.kernels.ops.speculative import spec_tree, target_only_sampling, tree
    from sglang.srt.speculative import eagle_utils

    spec_tree._is_cuda, spec_tree.sgl_build_tree_kernel_efficient = True, cuda_source.build
    tree.verify_tree_greedy = lambda **arguments: cuda_source.greedy(*arguments.values())
    eagle_utils.tree_speculative_sampling_target_only = (
        target_only_sampling.tree_speculative_sampling_target_only_triton
    )
    renorm_triton._prepare_probs = lambda probs: probs  # it asks for a GPU
    eagle_utils.top_k_renorm_prob = once_a_row(renorm_triton.top_k_renorm_probs_triton)
    eagle_utils.top_p_renorm_prob = once_a_row(renorm_triton.top_p_renorm_probs_triton)
    own = {name: getattr(eagle_utils, name).__wrapped__ for name in SGLANG.calls}
    lines = [call.args[0].getMessage() for call in handle.call_args_list]
    return SimpleNamespace(eagle=eagle_utils, lines=lines, off=lambda: mock.patch.multiple(eagle_utils, **own))


class Step:
    """What a worker has after drafting. Requests take `options` in turn, and those alike share a tree and logits."""

    def __init__(self, shape, options, copies=1, vocabulary=VOCABULARY, **server_args):
        from sglang.srt.managers.schedule_batch import ScheduleBatch
        from sglang.srt.model_executor.forward_mode import ForwardMode
        from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo, SamplingFacts

        torch.manual_seed(0), cases.random.seed(0)
        self.shape, self.server_args, self.group = shape, server_args, mock.Mock(world_size=1)
        kinds, count, nodes = len(options), len(options) * copies, shape[2]
        drafts = [cases.draft(*shape, ordered=True) for _ in options] * copies
        self.parents, self.parent_list, self.selected = (
            torch.tensor(each).long() for each in zip(*drafts, strict=True)
        )
        self.tokens = cases.distinct_candidates(self.parents[:kinds], vocabulary).repeat(copies, 1)
        logits = torch.randn(kinds, nodes, vocabulary) - 2 * torch.arange(1, vocabulary + 1).log()
        self.logits, self.draft_probs = logits.repeat(copies, 1, 1).flatten(0, 1), None
        if server_args.get("speculative_use_rejection_sampling"):
            self.draft_probs = (logits + torch.randn_like(logits))[:, :-1].softmax(2).repeat(copies, 1, 1)
            self.tokens[:, 1:] = self.draft_probs.flatten(0, 1).multinomial(1).view(count, -1)
        self.first_rows = torch.arange(count) % kinds * nodes  # of the first request that is alike

        temperatures, top_ks, top_ps, min_ps = map(torch.tensor, zip(*options * copies, strict=True))
        needs = dict(need_top_p=bool((top_ps < 1).any()), need_min_p=bool(min_ps.any()))
        self.info = SamplingBatchInfo(
            vocabulary, "cpu", temperatures[:, None], top_ps, top_ks.int(), min_ps,
            facts=SamplingFacts.from_top_ks(int(top_ks.min()), int(top_ks.max()), **needs),
        )  # fmt: skip
        lengths = torch.randint(1, 30, (count,))
        self.batch = ScheduleBatch(
            reqs=[], device="cpu", forward_mode=ForwardMode.DECODE, seq_lens=lengths, seq_lens_sum=int(lengths.sum())
        )

    def build(self, mode=0):
        from sglang.kernels.ops.speculative.spec_tree import TreeMaskMode
        from sglang.srt.speculative.eagle_info import EagleDraftInput
        from sglang.srt.speculative.eagle_worker_common import build_eagle_verify_input

        worker = mock.Mock(**{"model_runner.attn_backend.verify_mask": None})
        self.tree = build_eagle_verify_input(
            self.batch, EagleDraftInput(bonus_tokens=self.tokens[:, 0]), self.parent_list, self.selected,
            self.tokens[:, 1:], self.draft_probs, target_worker=worker, tree_mask_mode=TreeMaskMode(mode), device="cpu",
            **dict(zip(["topk", "num_steps", "num_draft_tokens"], self.shape, strict=True)),
        )  # fmt: skip
        names = "custom_mask", "positions", "retrieve_index", "retrieve_next_token", "retrieve_next_sibling"
        return [getattr(self.tree, name) for name in names]

    def accept(self, watermark=False, around=contextlib.nullcontext):
        from sglang.srt.layers.logits_processor import LogitsProcessorOutput
        from sglang.srt.runtime_context import get_context, get_parallel
        from sglang.srt.speculative.eagle_worker_common import accept_draft_tree

        with (
            get_context().override_server_args(**self.server_args),
            mock.patch.dict(get_parallel()._overrides, tp_group=self.group),
            around(),
        ):
            accepted = accept_draft_tree(
                self.batch, self.logits, self.info, watermark=watermark, verify_input=self.tree,
                logits_output=LogitsProcessorOutput(next_token_logits=self.logits), speculative_runtime_hooks=None,
            )  # fmt: skip
        return accepted.tokens, accepted.accept_index, accepted.accept_lens

    def target_probs(self, sglang):
        """By SGLang's own softmax and filters."""
        with sglang.off(), mock.patch.object(sglang.eagle, "tree_speculative_sampling_target_only") as sampler:
            self.build(), self.accept()
        return sampler.call_args.kwargs["target_probs"].flatten(0, 1)


@contextlib.contextmanager
def counted(reason):
    for calls in SGLANG.calls.values():
        calls.clear()
    yield
    assert [*SGLANG.calls.values()] == [{"specops": 1}, {reason: 1}]


def test_one_line_says_what_is_replaced(sglang):
    assert len(sglang.lines) == 1 and "_tree_accept in SGLang 1.0" in sglang.lines[0]


@pytest.mark.parametrize("mode", [0, 1, 2])
@pytest.mark.parametrize("shape", [CHAIN, TREE, (1, 1, 2), (8, 6, 32)])
def test_trees_and_greedy_tokens_are_the_same(shape, mode, sglang):
    step = Step(shape, [GREEDY] * 50)
    with sglang.off():
        theirs = step.build(mode), step.accept()
    with counted("specops"):
        torch.testing.assert_close((step.build(mode), step.accept()), theirs, rtol=0, atol=0)
    assert theirs[1][2].min() < theirs[1][2].max()


@pytest.mark.parametrize("shape", [CHAIN, TREE])
def test_raw_logits_give_the_tokens_of_the_probabilities_that_sglang_has_filtered(shape, sglang):
    step = Step(shape, SAMPLED, 10)
    logits, bounds = step.target_probs(sglang).log(), torch.arange(41) * shape[2]
    step.info.sampling_seeds = torch.arange(40)
    expected, *_ = specops.verify(
        logits, step.tokens.flatten(), step.parents.flatten(), bounds, shape[1] + 1,
        temperature=torch.ones(40), seeds=step.info.sampling_seeds, positions=step.batch.seq_lens,
    )  # fmt: skip
    with counted("specops"):
        step.build()
        assert torch.equal(cases.emitted(*step.accept()), expected)


@pytest.mark.parametrize("is_on", [False, True], ids=["off", "on"])
@pytest.mark.parametrize(
    ("shape", "drawn", "block"),
    [(CHAIN, False, False), (TREE, False, False), (CHAIN, True, False), (CHAIN, True, True)],
)
def test_samples_follow_sglangs_distribution(shape, drawn, block, is_on, sglang):
    probs = Step(shape, SAMPLED).target_probs(sglang)
    server_args = dict(speculative_use_rejection_sampling=drawn, speculative_use_block_verification=block)
    step = Step(shape, SAMPLED, 3000 if is_on else 15, **server_args)
    with counted("specops") if is_on else sglang.off():
        step.build()
        predict, rows, _ = step.accept()
    rows = rows[:, :1] if block else rows  # a block's length depends on later tokens
    requests, depths = (rows >= 0).nonzero().T
    rows = rows[requests, depths]
    assert_follow(probs, step.first_rows[requests] + rows % shape[2], predict[rows])


def test_ranks_share_their_samples_in_one_broadcast(sglang):
    step = Step(TREE, SAMPLED)
    step.group.world_size, step.group.broadcast.side_effect = 2, lambda results, src: results.fill_(7)
    step.build()
    assert all((each == 7).all() for each in step.accept()) and step.group.broadcast.call_count == 1


@pytest.mark.parametrize(
    ("reason", "watermark", "server_args"),
    [("a watermark", True, {}), ("acceptance thresholds", False, dict(speculative_accept_threshold_acc=0.5))],
)
def test_an_option_that_we_lack_goes_to_sglang_and_is_counted(reason, watermark, server_args, sglang):
    def run():
        torch.manual_seed(1)
        return step.build(), step.accept(watermark)

    step = Step(TREE, SAMPLED, **server_args)
    with sglang.off():
        theirs = run()
    with counted(reason):
        torch.testing.assert_close(run(), theirs, rtol=0, atol=0)


def test_ray_stops_it_at_start_up(sglang):
    with mock.patch.object(sys, "argv", ["serve", "--use-ray"]), pytest.raises(SystemExit, match="load no plugins"):
        load_plugins("1")


def test_another_release_or_signature_stops_it_at_start_up(sglang):
    with (
        mock.patch.object(importlib.metadata, "version", return_value="1.1.0"),
        pytest.raises(SystemExit, match=r"written for 1\.0, and this is 1\.1\.0"),
    ):
        load_plugins("1")
    with (
        mock.patch.dict(SGLANG.calls),
        mock.patch.object(sglang.eagle, "_tree_accept", lambda *, batch: None),
        pytest.raises(SystemExit, match=r"its _tree_accept takes \(batch=\), where we expect"),
    ):
        load_plugins("1")


@pytest.mark.parametrize(
    ("row", "shape", "option"),
    [
        ("chains of 4, greedy", CHAIN, GREEDY),
        ("chains of 4, temperature 1: the default", CHAIN, DEFAULT),
        ("trees of 32, greedy", (8, 6, 32), GREEDY),
        ("trees of 32, temperature 0.7, top-k and top-p", (8, 6, 32), (0.7, 50, 0.9, 0.0)),
    ],
)
def test_the_manual_has_the_launches_and_bytes(row, shape, option, sglang):
    from sglang.kernels.ops.speculative import tree

    step, counts = Step(shape, [option], 8, LLAMA_VOCABULARY), [Launches(), Launches()]
    for launches, switch in zip(counts, [sglang.off(), counted("specops")], strict=True):
        renorm = launches.kernel("renorm", lambda probs, _: torch.empty_like(probs))
        kernels = dict(top_k_renorm_prob=renorm, top_p_renorm_prob=renorm)
        kernels["tree_speculative_sampling_target_only"] = launches.kernel("sampler")
        with switch, mock.patch.multiple(sglang.eagle, **kernels):
            step.build()
            with mock.patch.object(tree, "verify_tree_greedy", launches.kernel("greedy")):
                step.accept(around=launches.counting)
    assert counts[1].names.count("specops::verify") == 1
    assert f"| {row} | {counts[0]} | {counts[1]} |" in (loader.HERE.parents[1] / "docs/engines/sglang.md").read_text()


def test_sglangs_own_model_loads_every_weight_of_a_trained_drafter(sglang, tmp_path):
    from safetensors.torch import load_file
    from sglang.srt.hf_transformers.config import get_config
    from sglang.srt.models.dspark import DSparkDraftModel
    from sglang.srt.runtime_context import get_context, get_parallel

    saved_at_random(tmp_path, tiny(num_hidden_layers=4))  # on part of the vocabulary, as by default
    config, stored = get_config(str(tmp_path), trust_remote_code=False), load_file(tmp_path / "model.safetensors")
    assert config.target_layer_ids == [1, 2]
    group = mock.Mock(world_size=1, rank_in_group=0)
    ranks = dict(tp_rank=0, attn_tp_rank=0, tp_group=group, attn_tp_group=group)
    with get_context().override_server_args(), mock.patch.dict(get_parallel()._overrides, ranks):
        model = DSparkDraftModel(config)
        for parameter in model.parameters():
            parameter.data.fill_(torch.nan)
        model.load_weights(stored.items())
    loaded, saved = (
        torch.cat([each.flatten().float() for each in own]) for own in (model.parameters(), stored.values())
    )
    assert torch.equal(loaded.sort().values, saved.sort().values)  # it joins some matrices

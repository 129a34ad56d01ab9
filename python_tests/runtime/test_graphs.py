"""The loop under CUDA graphs. Each test runs on a stand-in for them, and on the real ones if there is a GPU."""

import contextlib
import copy
import gc
import math
import warnings
import weakref
from unittest import mock

import pytest
import torch

import specops
from python_tests.decoding.models import GROUPED, Oracle, Recorder, greedy, prompts, tiny, tokens_of, transformers
from python_tests.runtime.pretended_gpu import pretended_gpu
from python_tests.runtime.test_users_model import ROTARY, adapted
from specops import drafters
from specops.controllers import Limits
from specops.drafters.tree_size import TreeSizer
from specops.dream import DreamDrafter
from specops.runtime import capture, graphs

BATCH = prompts(1, 21, 7)
ON_GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))


@pytest.fixture(params=["cpu", ON_GPU])
def device(request, monkeypatch):
    monkeypatch.setattr(graphs, "ROWS", (1, 4, 16, 64, 128))
    monkeypatch.setattr(graphs, "PATIENCE", 2)
    monkeypatch.setitem(drafters.recycling.FREE_ROWS, "cpu", 30)
    return request.param


@contextlib.contextmanager
def with_graphs(device):
    """Gives a list that grows by one for each wait."""
    if device == "cpu":
        with pretended_gpu() as waits:
            yield waits.names
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", f".*{capture.WAITED}")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode(0)


def decode(decoder, batch=BATCH, count=12, **options):
    with with_graphs(decoder.model.device.type):
        return decoder.generate(batch, count, **options)


def plain(model, batch=BATCH, count=12, **options):
    return tokens_of(specops.Decoder(model, None, graphs=False).generate(batch, count, **options))


def assert_all_replayed(decoder, results):
    assert (decoder.graphs.replays, decoder.graphs.eager) == (max(result.steps for result in results), {})


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "gemma2", "gpt2", "mamba", "bamba"])
def test_ragged_requests_that_end_apart_in_a_growing_cache_give_the_tokens_of_transformers(model_type, device):
    model = tiny(model_type).to(device)
    whole = [greedy(model, prompt, 28) for prompt in BATCH]
    stop = whole[0][4]
    expected = [tokens[: tokens.index(stop) + 1] if stop in tokens else tokens for tokens in whole]
    results = decode(decoder := specops.Decoder(model, Oracle(whole)), count=28, stop_tokens=[stop])
    assert tokens_of(results) == expected
    assert_all_replayed(decoder, results)
    assert decoder.graphs.captures < decoder.graphs.replays


DRAFTERS = {
    "none": lambda model: None,
    "auto": lambda model: "auto",
    "recycle": lambda model: "recycle",
    "a model": lambda model: specops.ModelDrafter(near(model), nodes=12, width=3),
    "best first": lambda model: specops.ModelDrafter(near(model), best_first=True),
    "drawn": lambda model: specops.ModelDrafter(near(model), tree=[-1, 0, 0, 1], drawn=True),
    "staged": lambda model: drafters.staged(near(model), None, depth=2),
    "hidden states": lambda model: drafters.dynamic_exit(model),
    "attention": lambda model: drafters.attended_keys(model, 8, every=1),
    "recent keys": lambda model: drafters.recent_keys(model, 8),
    "early exit": lambda model: drafters.early_exit(model, 1),
    "dream": lambda model: DreamDrafter(model),
}


def near(model):
    small = copy.deepcopy(model).requires_grad_(False)
    small.lm_head.weight += 0.1 * torch.randn(small.lm_head.weight.shape, generator=torch.Generator()).to(model.device)
    return small


@pytest.mark.parametrize("name", DRAFTERS)
def test_any_drafter_drafts_and_emits_as_it_does_eagerly(name, device):
    model = tiny().to(device)
    options = dict(temperature=0.7, seed=1, frequency_penalty=0.1, begin_suppress_tokens=[3])
    ours, eager = (Recorder(drafters.named.make_drafter(DRAFTERS[name](model))) for _ in range(2))
    results = decode(decoder := specops.Decoder(model, ours), count=9, **options)
    assert tokens_of(results) == tokens_of(specops.Decoder(model, eager, graphs=False).generate(BATCH, 9, **options))
    assert_all_replayed(decoder, results)
    if name != "auto":  # which goes by its timings
        assert [list(draft.tokens) for _, draft in ours.drafts] == [list(draft.tokens) for _, draft in eager.drafts]
    if name in ("a model", "best first", "drawn", "staged"):
        assert ours.drafter.graphs.replays and not ours.drafter.graphs.eager and not eager.drafter.graphs.replays


class Keeper(specops.Drafter):
    """Drafts trees of these sizes in turn, or of a size for each request, and keeps all that it is shown."""

    observed_layers = (0, -1)

    def __init__(self, *sizes):
        self.sizes, self.kept = [*sizes], []

    def attach(self, session):
        self.session = session

    def propose(self, requests):
        self.sizes.append(size := self.sizes.pop(0))
        sizes = size if isinstance(size, tuple) else [size] * len(requests)
        return [specops.Draft([7] * size, [node // 2 - 1 for node in range(size)]) for size in sizes]

    def observe_attention(self, seen):
        self.kept += [seen.q, seen.lse, seen.plan.cu_nodes]

    def observe(self, emitted, logits):
        self.kept.append(logits)

    def observe_hidden(self, requests, states):
        self.kept += states


def test_what_a_drafter_is_shown_has_no_padding_and_outlasts_later_replays(device):
    model = tiny("gemma2").to(device)
    ours, eager = (Keeper((110, 0, 0), (70, 40, 0), 0, (110, 0, 0), (70, 40, 0), 2, 21) for _ in range(2))
    results = decode(decoder := specops.Decoder(model, ours), count=8)
    specops.Decoder(model, eager, graphs=False).generate(BATCH, 8)
    assert_all_replayed(decoder, results)
    torch.testing.assert_close(ours.kept, eager.kept, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("model_type", ["llama", "bamba"])
def test_padding_writes_nothing(model_type, device):
    """A fourth request and the spare rows are padding, and then so is each request that ends."""
    model = tiny(model_type).to(device)
    model.get_input_embeddings().weight.data[0] = math.nan  # the padding's token
    decoder, options = specops.Decoder(model, drafter := Keeper(2)), dict(suppress_tokens=[0])
    requests = decoder.admit([[1], [2] * 6, [3] * 3], 9, **options)
    with with_graphs(device):
        stream = decoder.run(requests)
        next(stream)
        (cache := drafter.session.cache).reserve([20] * 5)
        requests[0].room = 0  # it has the first page and the first slot, which padding's zeros would name
        cache.free, pages = [], cache.pages.pop(0)
        cache.reserve([40] * 5)

        def idle():
            return [each[pages] for each in cache.tensors()] + [each[0].clone() for each in cache.states.values()]

        before = idle()
        list(stream)
    assert pages[0] == 0 and decoder.graphs.replays and not decoder.graphs.eager
    torch.testing.assert_close(idle(), before, atol=0, rtol=0, equal_nan=True)
    assert [each.tokens[each.prompt_length :] for each in requests[1:]] == plain(
        model, [[2] * 6, [3] * 3], 9, **options
    )


@pytest.mark.parametrize("model_type", ["llama", "bamba"])
def test_a_nan_in_a_rejected_branch_spoils_nothing(model_type, device):
    expected = plain(model := tiny(model_type).to(device), [[5, 9]])
    unused = next(token for token in range(61) if token not in [5, 9, *expected[0]])
    model.get_input_embeddings().weight.data[unused] = math.inf

    class Spoilt(Oracle):
        def tree(self, right):
            return specops.Draft([unused, *right], [-1, -1, 1, 2][: 1 + len(right)])

    assert tokens_of(decode(specops.Decoder(model, Spoilt(expected)), [[5, 9]])) == expected


@pytest.mark.parametrize("model_type", ["llama", "bamba"])
def test_tokens_that_a_drafter_has_rolled_back_ride_in_the_replay(model_type, device):
    class Forgetful(Oracle):
        def attach(self, session):
            self.session = session

        def propose(self, requests):
            self.session.rollback(0, len(requests[0].tokens) - 2)
            return super().propose(requests)

    expected = plain(model := tiny(model_type).to(device))
    results = decode(decoder := specops.Decoder(model, Forgetful(expected)))
    assert tokens_of(results) == expected
    assert_all_replayed(decoder, results)


def waits_in_each_step(decoder, **options):
    sampling = dict(temperature=0.9, top_k=5, repetition_penalty=1.1, suppress_tokens=[2], min_tokens=3, logprobs=2)
    with with_graphs(decoder.model.device.type) as waited:
        stream, counts = decoder.stream(BATCH[1:], 24, seed=0, stop_tokens=[2], **sampling, **options), []
        for index, _ in stream:
            counts += [len(waited)] * (index == 0)
    return {*map(int.__sub__, counts[1:4], counts)}


@pytest.mark.parametrize("name", sorted(DRAFTERS.keys() - {"staged", "hidden states"}))
def test_a_step_waits_for_the_gpu_once(name, device):
    """Those left out decide on the host how far to go on, level by level."""
    model = tiny().to(device)
    assert waits_in_each_step(specops.Decoder(model, DRAFTERS[name](model))) == {1}


@pytest.mark.parametrize(("model_type", "drafter", "waits"), [("bamba", "recycle", 1), ("gemma2", "model", 2)])
def test_a_grammar_adds_a_wait_only_for_trees_that_are_on_the_gpu(model_type, drafter, waits, device):
    xgrammar = pytest.importorskip("xgrammar")
    info = xgrammar.TokenizerInfo([*"abcdefghij"], vocab_size=61)
    grammar = xgrammar.GrammarCompiler(info).compile_regex("[a-j]{99}")
    model = tiny(model_type).to(device)
    decoder = specops.Decoder(model, near(model) if drafter == "model" else drafter)
    assert waits_in_each_step(decoder, grammar=[grammar, None]) == {waits}


@pytest.mark.parametrize("model_type", ["llama", "bamba"])
@pytest.mark.parametrize("drawn", [False, True])
def test_ragged_trees_that_stay_on_the_gpu_are_verified_as_on_the_host(model_type, drawn, device):
    """A small top-k leaves drawn nodes without children, and a budget leaves trees of any size."""

    class Ragged(specops.ModelDrafter):
        observed_layers, on_host = (-1,), False

        def propose(self, requests):
            self.limits = self.limits if drawn else Limits(budget=7)
            self.drafts = super().propose(requests)
            return [*self.drafts] if self.on_host else self.drafts

        def observe(self, emitted, logits):
            sizes.add(tuple(len(draft.tokens) for draft in self.drafts))
            shown.append(logits)

        def observe_hidden(self, requests, states):
            shown.extend(states)

    model, runs = tiny(model_type).to(device), []
    sampling = [specops.SamplingParams(1.0, top_k, begin_suppress_tokens=[3], logprobs=1) for top_k in (1, 9, 2)]
    for Ragged.on_host in (False, True):
        sizes, shown, shape = set(), [], dict(tree=[-1, 0, 0, 0, 1, 1, 2], drawn=True) if drawn else {}
        results = decode(specops.Decoder(model, Ragged(near(model), **shape)), sampling=sampling, seed=3)
        runs.append(
            ([[step[:4] for step in each.history] for each in results], [each.logprobs for each in results], shown)
        )
    assert runs[0][0] == runs[1][0] and any(len({*each}) > 1 for each in sizes)
    torch.testing.assert_close(runs[0][1:], runs[1][1:], atol=1e-3, rtol=1e-3)


def test_graphs_serve_later_calls_until_the_cache_must_grow(device, monkeypatch):
    monkeypatch.setattr("specops.runtime.request.LIKELY_TOKENS", 12)
    decoder, captures = specops.Decoder(model := tiny().to(device), None), []
    for batch in ([[1] * 9], [[2] * 3], [[3] * 40], [[4] * 9]):
        assert tokens_of(decode(decoder, batch)) == plain(model, batch)
        captures.append(decoder.graphs.captures)
    assert captures == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("model_type", "sizes", "requests", "captures"),
    [
        ("llama", (40, 9, 2, 0), 1, [1, 1, 4]),
        ("llama", (25,), 3, [1, 1, 1]),  # too many rows to share
        ("bamba", (40, 9, 2, 0), 1, [2, 2, 5]),  # whose small trees keep a mask of one word
        ("mixtral", (40, 9, 2, 0), 1, [4, 4, 4]),  # whose padding would read experts
    ],
)
def test_small_passes_share_a_graph_until_they_are_common(model_type, sizes, requests, captures, device, monkeypatch):
    monkeypatch.setattr("specops.runtime.cache.PAGE_SIZE", 64)  # so that the cache never grows
    model, batch = tiny(model_type, **GROUPED if model_type == "mixtral" else {}).to(device), BATCH[1:2] * requests
    decoder, found = specops.Decoder(model, Keeper(*sizes)), []
    for _ in captures:
        assert tokens_of(decode(decoder, batch, 5)) == plain(model, batch, 5)
        found.append(decoder.graphs.captures)
    assert found == captures and not decoder.graphs.eager


@pytest.mark.parametrize(("patience", "captures"), [(256, 1), (3, 2)])
def test_auto_at_first_captures_no_more_than_plain_decoding(patience, captures, device, monkeypatch):
    """Its sizer takes every node that it is offered."""
    monkeypatch.setattr("specops.runtime.cache.PAGE_SIZE", 256)
    monkeypatch.setattr(graphs, "ROWS", (64, 128))
    monkeypatch.setattr(graphs, "PATIENCE", patience)
    monkeypatch.setattr(TreeSizer, "most_rows", lambda self, roots: 128)
    monkeypatch.setattr(TreeSizer, "choose", lambda self, roots, chances: len(chances))
    decoder = specops.Decoder(model := tiny().to(device))
    assert tokens_of(decode(decoder, prompts(100), 30)) == plain(model, prompts(100), 30)
    assert decoder.graphs.captures == captures


def test_a_wide_tree_at_the_end_of_a_text_does_not_cost_its_graph(device, monkeypatch):
    monkeypatch.setattr("specops.runtime.cache.PAGE_SIZE", 64)
    monkeypatch.setattr("specops.runtime.request.LIKELY_TOKENS", 512)
    decoder = specops.Decoder(tiny().to(device), Keeper(70, 70, 120))
    decode(decoder, prompts(50), 6)
    assert decoder.graphs.captures == 1 and not decoder.graphs.eager


def test_the_spare_pages_count_against_cache_bytes(device, monkeypatch):
    monkeypatch.setattr("specops.runtime.request.LIKELY_TOKENS", 12)
    session, batch = specops.Session(model := tiny().to(device)), prompts(20, 20, 20)
    most = 3 * session.cache.bytes_for(24, session.architecture)
    assert tokens_of(decode(decoder := specops.Decoder(model, None, cache_bytes=most), batch, 4)) == plain(
        model, batch, 4
    )
    assert 0 < decoder.graphs.cache_bytes <= most


def test_a_kept_decoder_follows_weights_types_settings_and_adapters(device, monkeypatch):
    monkeypatch.setattr("specops.runtime.request.LIKELY_TOKENS", 12)
    model = adapted(base=tiny("mistral"), target_modules=["q_proj", "down_proj"]).to(device)
    decoder, layer, texts = specops.Decoder(model, None), model.base_model.model.model.layers[0], []
    for change in (
        lambda: None,
        lambda: layer.mlp.up_proj.weight.data.neg_(),
        lambda: setattr(layer.mlp.up_proj.weight, "data", -2 * layer.mlp.up_proj.weight.data),
        lambda: setattr(layer.self_attn, "scaling", 2.0),
        lambda: layer.mlp.down_proj.scaling.update(default=9.0),
        model.disable_adapter_layers,
        lambda: setattr(model.config, "sliding_window", 3),
        lambda: model.load_state_dict({name: -each for name, each in model.state_dict().items()}, assign=True),
    ):
        change()
        texts.append(plain(model, BATCH[2:], 6))
        assert tokens_of(decode(decoder, BATCH[2:], 6)) == texts[-1]
    assert not decoder.graphs.eager and all(map(list.__ne__, texts, texts[1:]))


@pytest.mark.parametrize("change", ["weights", "clear"])
def test_what_happens_in_the_middle_of_a_stream_counts(change, device, monkeypatch):
    monkeypatch.setattr("specops.runtime.request.LIKELY_TOKENS", 12)

    def text(**options):
        decoder, tokens = specops.Decoder(model := tiny().to(device), None, **options), []
        for _, run in decoder.stream(BATCH[2:], 9):
            if len(tokens := tokens + run) == 4 and change == "weights":
                model.lm_head.weight.data = -model.lm_head.weight.data
            elif len(tokens) == 4:
                decoder.graphs.clear()
        return tokens, decoder.graphs.replays

    with with_graphs(device):
        assert text() == (text(graphs=False)[0], 8 if change == "weights" else 3)


def steered(way, monkeypatch):
    """A model with code of the user's, and the switch that this reads."""
    model, strength, source = tiny(), [1.0], transformers.models.llama.modeling_llama
    mlp, rotate = model.model.layers[0].mlp, source.rotate_half
    if way == "hook":
        mlp.register_forward_hook(lambda module, inputs, output: strength[0] * output)
    elif way == "forward":
        mlp.forward = lambda x, own=mlp.forward: strength[0] * own(x)
    else:
        monkeypatch.setattr(source, "rotate_half", lambda x: strength[0] * rotate(x))
    return model, strength


@pytest.mark.parametrize(
    ("way", "reason"),
    [("hook", "a hook on model.layers.0.mlp"), ("forward", "runs in model.layers.0.mlp"), ("patch", ".rotate_half")],
)
def test_the_users_own_code_runs_in_every_step(way, reason, device, monkeypatch):
    model, strength = steered(way, monkeypatch)
    decoder = specops.Decoder(model.to(device), None)
    for strength[0] in (1.0, -2.0):
        assert tokens_of(decode(decoder, BATCH[2:], 6)) == plain(model, BATCH[2:], 6)
    [(said, steps)] = decoder.graphs.eager.items()
    assert said.endswith(reason) and (steps, decoder.graphs.replays) == (10, 0)


def with_eager_experts(monkeypatch):
    """They are chosen on the host. A CPU would otherwise run ours, which are not."""
    (model := tiny("qwen3_next")).set_experts_implementation("eager")
    monkeypatch.setattr("specops.runtime.runner.experts", type(model.model.layers[0].mlp.experts).forward.__wrapped__)
    return model


@pytest.mark.parametrize("case", ["experts", "rotary", "rows", "autocast", "checks", "off"])
def test_what_cannot_be_replayed_runs_eagerly_and_says_why(case, device, monkeypatch):
    options = ROTARY["dynamic"] if case == "rotary" else {}
    model = with_eager_experts(monkeypatch) if case == "experts" else tiny(**options)
    if case == "checks":
        monkeypatch.setenv("SPECOPS_CHECK", "1")
    decoder = specops.Decoder(model.to(device), Keeper(50 if case == "rows" else 2), graphs=case != "off")
    with torch.autocast(device, enabled=case == "autocast") if device == "cuda" else cpu_autocast(case == "autocast"):
        results = decode(decoder, count=4)
        assert tokens_of(results) == plain(model, count=4) or (case, device) == ("autocast", "cuda")
    reason = {
        "experts": "the model's forward waits for the GPU, at ",
        "rotary": "a dynamic rotary embedding",
        "rows": "a pass has more than 128 rows",
        "autocast": "autocast is on",
        "checks": "SPECOPS_CHECK=1",
        "off": "graphs=False",
    }[case]
    [(said, steps)] = decoder.graphs.eager.items()
    assert said.startswith(reason) and (steps, decoder.graphs.replays) == (3, 0)


def cpu_autocast(enabled):
    """A real one would change the types that the CPU's kernels are given."""
    return mock.patch("torch.is_autocast_enabled", lambda *_: enabled)


def test_without_a_gpu_every_step_says_so():
    (decoder := specops.Decoder(tiny(), None)).generate(BATCH, 4)
    assert (decoder.graphs.replays, decoder.graphs.eager) == (0, {"the model is not on a GPU": 3})


def test_a_capture_that_fails_is_reported_and_the_batch_goes_on(monkeypatch):
    decoder = specops.Decoder(model := with_eager_experts(monkeypatch), None)
    with mock.patch.object(capture, "_first_wait", lambda _: None), pytest.warns(match="without CUDA graphs"):
        assert tokens_of(decode(decoder, count=4)) == plain(model, count=4)
    [(said, steps)] = decoder.graphs.eager.items()
    assert said.startswith("a capture failed: CUDA error") and steps == 3 and gc.isenabled()


def test_the_cache_goes_with_its_decoder_without_the_collector(device):
    decoder = specops.Decoder(tiny("bamba").to(device), drafter := Keeper(2))
    gc.disable()
    try:
        decode(decoder, count=3)
        cache = weakref.ref(drafter.session.cache)
        del decoder, drafter
        assert cache() is None
    finally:
        gc.enable()


def test_graphs_is_true_or_false():
    with pytest.raises(TypeError, match="graphs must be True or False, got 'False'"):
        specops.Decoder(tiny(), graphs="False")

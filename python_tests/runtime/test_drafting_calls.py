"""What a drafter of one's own builds on: a routed pass, a request's noise and forks, and a draft's paths."""

import math

import pytest
import torch

import specops
from bench.tiny_models import tiny_model, tiny_multimodal
from python_tests.decoding.models import prompts, tiny, tokens_of
from specops import Draft, Request, SamplingParams

TREE = {0: Draft([5, 6, 7], [-1, 0, 0]), 1: Draft([8])}


def session_of(kind, weights=None):
    session = specops.Session(specops.quantize_model(tiny(kind), weights) if weights else tiny(kind))
    session.sync(dict(enumerate(prompts(9, 4))))
    return session


@pytest.mark.parametrize(("kind", "weights"), [("llama", None), ("qwen3", "int8"), ("gemma2", None), ("gpt2", None)])
def test_a_route_runs_the_layers_and_halves_that_it_says(kind, weights):
    session = session_of(kind, weights)
    routes = [
        (lambda layer, x, run: run(x), []),
        (lambda layer, x, run: run(run(x, "attention"), "mlp"), []),
        (lambda layer, x, run: (run(x.flip(1)), run(x))[1], []),
        (lambda layer, x, run: run(x, "mlp") if layer else run(x), [(1, "attention")]),
        (lambda layer, x, run: run(x) if layer else x, [(0, "attention"), (0, "mlp")]),
    ]
    for route, skip in routes:
        found, expected = (session.forward(TREE, **each).logits for each in ({"route": route}, {"skip": skip}))
        torch.testing.assert_close(found, expected, atol=0.2 if weights else 1e-4, rtol=0)


@pytest.mark.parametrize("make", [lambda: tiny_model("gpt_oss"), lambda: tiny_multimodal("ernie4_5_vl_moe")])
def test_route_and_skip_can_leave_out_experts_that_also_give_their_scores(make):
    session = specops.Session(make())
    last = session.runner.depth - 1
    halves = session.forward(TREE, route=lambda layer, x, run: run(run(x, "attention"), "mlp")).logits
    torch.testing.assert_close(halves, session.forward(TREE).logits, atol=1e-4, rtol=0)
    routed = session.forward(TREE, route=lambda layer, x, run: run(x, "attention" if layer == last else None)).logits
    torch.testing.assert_close(session.forward(TREE, skip=[(last, "mlp")]).logits, routed, atol=1e-4, rtol=0)


def test_an_mlp_by_another_name_cannot_be_skipped():
    with pytest.raises(ValueError, match="GraniteMoeForCausalLM: it has no module named mlp"):
        specops.Session(tiny_model("granitemoe")).forward(TREE, skip=[(0, "mlp")])


def test_a_routed_pass_leaves_the_text_alone_and_cannot_be_kept():
    session = session_of("llama")
    before = session.forward(TREE).logits
    scored = session.forward(TREE, route=lambda layer, x, run: run(x * math.nan))
    with pytest.raises(RuntimeError, match="only the session's latest forward"):
        session.commit(scored, [[0], [0]])
    with pytest.raises(ValueError, match="are for drafting"):
        session.sync({0: [1]}, route=lambda layer, x, run: x)
    assert torch.equal(session.forward(TREE).logits, before)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (
            "llama",
            dict(route=lambda layer, x, run: None),
            r"route's result must be a tensor of shape \[4, 32\], got None",
        ),
        ("llama", dict(route=lambda layer, x, run: run(x[:1])), r"run's input must be .*, got \[1, 32\]"),
        ("llama", dict(route=lambda layer, x, run: run(x, "both")), "half must be"),
        ("llama", dict(route=lambda layer, x, run: x, hidden=[-1]), "cannot go with skip or hidden"),
        ("bamba", dict(route=lambda layer, x, run: x), "route needs one attention in every layer"),
    ],
)
def test_a_bad_route_is_refused(kind, options, message):
    with pytest.raises(ValueError, match=message):
        session_of(kind).forward(TREE, **options)


@pytest.mark.parametrize("options", [{}, dict(temperature=0.7), dict(temperature=1.5, top_k=9, top_p=0.8, min_p=0.02)])
def test_the_targets_own_logits_give_the_tokens_that_it_will_emit(options):
    model, (prompt,), sampling = tiny(), prompts(5), SamplingParams(**options)
    (plain,) = specops.Decoder(model, None).generate([prompt], 20, sampling, seed=-7)
    logits = specops.Session(model).forward({0: Draft(prompt + plain.tokens[:-1])}).logits[4:]
    request = Request(3, prompt, 5, 20, sampling, -7)
    assert [first for first, *_ in request.likeliest(logits, range(20), k=2)] == plain.tokens
    assert request.fork(prompt + plain.tokens[:6], 1).likeliest(logits[6:7]) == [plain.tokens[6:7]]


def test_likeliest_gives_only_tokens_that_the_target_could_emit():
    logits = torch.tensor([[0, 1, 2, 9], [0, math.nan, 0, 0], [-math.inf, 0, -math.inf, 0]])
    assert Request(0, [1], 1, 9, vocabulary=3).likeliest(logits, k=2) == [[2, 1], [], [1]]
    with pytest.raises(ValueError, match=r"\[N, V\], got shape \[4\]"):
        Request(0, [1], 1, 9).likeliest(logits[0])


def test_a_fork_keeps_the_filters_and_drops_what_would_stop_it():
    request = Request(3, [1, 2], 2, 9, SamplingParams(0.5, top_k=4, stop_tokens=[1], presence_penalty=1), 7)
    fork = request.fork(request.tokens, 2)
    fork.extend([5])
    assert (fork.index, fork.tokens, fork.room, fork.seed, fork.group) == (3, [1, 2, 5], 1, 7, request.group)
    assert fork.sampling == SamplingParams(0.5, top_k=4) and request.tokens == [1, 2]


def test_a_wrapper_takes_a_name_and_says_when_it_must_keep_its_own_rows_back():
    class Branching(specops.drafters.Wrapper):
        def propose(self, requests):
            return [Draft.from_paths([*draft.paths(), [60, 60]]) for draft in super().propose(requests)]

    model, batch = tiny(), prompts(5, 7)
    plain = tokens_of(specops.Decoder(model, None).generate(batch, 9))
    for drafter in (specops.drafters.Wrapper("auto"), Branching(specops.drafters.Wrapper(tiny(seed=1)))):
        assert tokens_of(specops.Decoder(model, drafter).generate(batch, 9)) == plain
    with pytest.raises(ValueError, match="Branching has changed the trees of AutoDrafter"):
        specops.Decoder(model, Branching("auto")).generate(batch, 9)
    with pytest.raises(ValueError, match="drafter must be"):
        Branching(specops.LookupDrafter())


def test_a_drafts_paths_and_their_nodes():
    draft = Draft.from_paths([[1, 2], [1, 3, 2], [1], [4]])
    assert draft.paths() == [[1, 2], [1, 3, 2], [4]] and Draft().paths() == [] and Draft([7, 7]).paths() == [[7, 7]]
    assert draft.nodes_of(torch.tensor([1, 3, 2])) == [0, 2, 3] and Draft([1, 1], [-1, -1]).nodes_of([1]) == [0]
    with pytest.raises(ValueError, match="no token 4 at depth 2"):
        draft.nodes_of([1, 4])


@pytest.mark.parametrize(
    "rows", [torch.tensor([False, False, True]), torch.tensor([1.5]), torch.tensor([[1]]), [1.5], [3], 2, "a"], ids=str
)
def test_rows_that_are_not_indices_are_refused(rows):
    with pytest.raises((TypeError, ValueError), match=r"rows? must be"):
        specops.Session(tiny()).forward({0: Draft([5, 6, 7])}, rows=rows)

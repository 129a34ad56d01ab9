import random

import pytest
import torch

import specops
from bench.tiny_models import tiny_model
from python_tests.decoding.models import VOCABULARY, greedy, paths_of, prompts, tiny
from python_tests.ops.test_torch import DEVICES
from specops import Draft, Session


def own_logits(model, tokens):
    return model(torch.tensor([tokens], device=model.device)).logits[0, -1].detach()


def assert_close(logits, model, texts):
    expected = torch.stack([own_logits(model, text) for text in texts])
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2", "bamba", "qwen3_next"])
def test_any_order_of_calls_gives_the_logits_of_each_sequences_own_text(model_type, device):
    model, rng = tiny(model_type).to(device), random.Random(1)
    session, texts = Session(model), {}

    def tokens(most):
        return [rng.randrange(VOCABULARY) for _ in range(rng.randint(1, most))]

    for _ in range(70):
        names, call = rng.sample("abcd", rng.randint(1, 3)), rng.choice(["sync", "score", "score", "fork", "back"])
        if call == "sync":
            texts |= {name: texts.get(name, [])[: rng.randint(0, 20)] + tokens(19) for name in names}
            assert_close(session.sync({name: texts[name] for name in names}).logits, model, map(texts.get, names))
        elif call == "score":
            trees = {name: Draft(own := tokens(5), [rng.randint(-1, i - 1) for i in range(len(own))]) for name in names}
            scored, paths = session.forward(trees), []
            ends = [[*texts.setdefault(name, []), *path] for name in names for path in paths_of(trees[name])]
            assert_close(scored.logits, model, ends)
            for name, tree in trees.items():
                paths.append(path := [rng.randrange(-1, len(tree.tokens))])
                while path[0] >= 0:
                    path.insert(0, tree.parents[path[0]])
                del path[0]
                texts[name] = texts[name] + [tree.tokens[node] for node in path]
            session.commit(scored, paths)
        elif names[0] in texts and call == "fork" and len(names) > 1:
            session.fork(*names[:2])
            texts[names[1]] = texts[names[0]]
        elif names[0] in texts and rng.random() < 0.3:
            session.release(names[0])
            del texts[names[0]]
        elif names[0] in texts:
            session.rollback(names[0], length := rng.randint(0, 20))
            is_lost = session.architecture.is_recurrent and length < len(texts[names[0]])
            texts[names[0]] = texts[names[0]][: 0 if is_lost else length]
        assert session.tokens == texts
    for name in list(texts):
        session.release(name)
    assert sorted(session.cache.free) == [*range(session.cache.page_count)]


def test_a_sync_reads_only_what_is_new_and_a_fork_shares_its_pages():
    session, (text,) = Session(tiny()), prompts(41)
    session.sync({0: text})
    in_use = session.cache.page_count - len(session.cache.free)
    for sample in range(1, 6):
        session.fork(0, sample)
        assert len(session.sync({sample: [*text, sample, 1]}, hidden=[-1]).hidden) == 2
    assert session.cache.page_count - len(session.cache.free) == in_use + 5


def test_a_cache_keeps_its_texts_when_it_grows_into_huge_pages():
    model, (prompt,) = tiny(), prompts(70)
    session = Session(model)
    session.sync({0: prompt[:-1]})
    session.cache.reserve([100_000])
    assert not session.cache.tensors()[0].untyped_storage().resizable()  # it is mapped
    assert_close(session.sync({0: prompt}).logits, model, [prompt])


def test_verify_and_commit_decode_a_text():
    model, (text,) = tiny(), prompts(9)
    session, answer = Session(model), greedy(model, text, 3)
    session.sync({"a": text[:-1]})
    scored = session.forward({"a": Draft([text[-1], answer[0] ^ 1, *answer[:2]], [-1, 0, 0, 2])})
    emitted, path, lengths, _ = specops.verify(
        scored.logits, scored.plan.tokens, scored.plan.parents, scored.plan.cu_nodes, 4
    )
    session.commit(scored, path, lengths)
    assert emitted.tolist() == [[*answer, -1]] and session.tokens == {"a": text + answer[:2]}


@pytest.mark.parametrize("model_type", ["llama", "bamba"])
def test_a_step_reads_whatever_its_session_lacks(model_type):
    model, texts = tiny(model_type), prompts(90, 9, 5, 7)
    session, answers = Session(model), [greedy(model, text, 6) for text in texts]
    session.sync({1: texts[1][:4], 2: texts[2][:0:-1], 3: [*texts[3], 1, 2]})
    requests = [specops.Request(index, text.copy(), len(text), 6) for index, text in enumerate(texts)]
    sampler = specops.Sampler(requests, VOCABULARY, session.device)
    for start in (0, 3):
        drafts = [Draft([answer[start] ^ 1, *answer[start : start + 2]], [-1, -1, 1]) for answer in answers]
        result = specops.speculative_step(session, requests, drafts, sampler)
        assert (result.emitted, result.paths) == ([answer[start : start + 3] for answer in answers], [[0, 2, 3]] * 4)


def stepped(session, request):
    sampler = specops.Sampler([request], session.architecture.vocabulary, session.device)
    while request.room:
        specops.speculative_step(session, [request], [Draft([])], sampler)
    return request.tokens[request.prompt_length :]


def test_a_text_that_passes_a_rotary_switch_is_read_anew():
    model, text = tiny_model("phi3"), [*range(20, 90)]
    switch = model.config.rope_parameters["original_max_position_embeddings"]
    session = Session(model)
    for length in (switch - 1, switch, switch + 1, switch + 3, switch - 2):
        assert_close(session.sync({0: text[:length]}).logits, model, [text[:length]])
    for length in (switch - 3, switch + 1):
        expected = text[:length]
        for _ in range(8):
            expected.append(int(own_logits(model, expected).argmax()))
        assert stepped(Session(model), specops.Request(0, text[:length], length, 8)) == expected[length:]


def test_a_request_has_a_fresh_seed_and_a_step_takes_only_its_samplers_live_requests():
    session = Session(tiny())
    requests = [specops.Request(0, [5, 9], 2, 12, specops.SamplingParams(temperature=2.0)) for _ in range(3)]
    sampler = specops.Sampler(requests[:1], VOCABULARY, session.device)
    with pytest.raises(ValueError, match="made for other requests"):
        specops.speculative_step(session, requests[1:2], [Draft([])], sampler)
    assert len({tuple(stepped(session, request)) for request in requests}) == 3
    with pytest.raises(ValueError, match="none that has ended"):
        specops.speculative_step(session, requests[:1], [Draft([])], sampler)


def test_a_hook_that_is_added_later_counts():
    model, (text,) = tiny(), prompts(9)
    session = Session(model)
    model.model.layers[0].mlp.down_proj.register_forward_hook(lambda module, inputs, output: -output)
    assert_close(session.sync({0: text}).logits, model, [text])


def stale(session):
    scored = session.forward({0: Draft([1])})
    session.forward({0: Draft([2])})
    session.commit(scored, [[0]])


def stale_plan(session):
    plan = session.plan({0: Draft([1])})
    session.sync({1: [2]})
    session.forward(plan)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.sync([[1]]), "texts must be a dict"),
        (lambda s: s.sync({0: [1], "b": []}), r"the length of texts\['b'\] must be from 1"),
        (lambda s: s.sync({0: [VOCABULARY]}), r"texts\[0\]\[0\] must be from 0 to 60"),
        (lambda s: s.sync({0: [1] * 13}), "would pass the model's 12 positions"),
        (lambda s: s.forward({0: Draft([1] * 10)}), "would pass the model's 12 positions"),
        (lambda s: s.forward({0: [1]}), r"trees\[0\] must be a specops.Draft"),
        (lambda s: s.forward({0: Draft([1])}, hidden=[3]), "each hidden layer must be from -3 to 2"),
        (lambda s: s.commit(s.forward({0: Draft([1, 2, 3], [-1, 0, 0])}), [[0, 1, 2]]), "from a root to a child"),
        (lambda s: s.commit(s.forward({0: Draft([1])}), [[0], [0]]), "a row for each of the 1 trees"),
        (stale_plan, "this plan is out of date"),
        (lambda s: s.sync({0: [1]}, skip=[(0, "mlp")]), "what they read cannot be kept"),
        (stale, "only the session's latest forward"),
        (lambda s: s.fork("nobody", 0), "fork needs a sequence of this session"),
    ],
)
def test_a_wrong_call_is_refused_and_changes_nothing(call, message):
    session = Session(model := tiny("gpt2", n_positions=12))
    session.sync({0: [5, 6, 7]})
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call(session)
    assert_close(session.forward({0: Draft([8])}).logits, model, [[5, 6, 7, 8]])


def test_a_drafter_is_told_everything_through_public_hooks():
    model, batch, heard = tiny(), prompts(5, 3), []
    answers = [greedy(model, prompt, 4) for prompt in batch]

    class Listener(specops.Drafter):
        def attach(self, session):
            self.session = session

        def propose(self, requests):
            assert all(self.session.tokens[each.index] == each.tokens[:-1] for each in requests)
            self.session.sync({requests[0].index: [*reversed(requests[0].tokens), 1, 2]})  # which the step takes back
            return [
                Draft([answers[r.index][1] ^ 1, *answers[r.index][1 : 1 + 2 * r.index]], [-1, -1, 1][: 1 + 2 * r.index])
                for r in requests
            ]

        def observe_paths(self, paths):
            heard.append(paths)

        def observe_end(self, request):
            heard.append(request.index)

    assert [result.tokens for result in specops.Decoder(model, Listener()).generate(batch, 4)] == answers
    assert heard == [[[0], [0, 2, 3]], 1, [[0]], [[0]], 0]


def test_a_drafter_that_changes_a_requests_tokens_is_refused():
    class Careless(specops.Drafter):
        def propose(self, requests):
            requests[0].tokens.append(1)
            return [Draft([1])]

    with pytest.raises((ValueError, RuntimeError), match="tokens"):
        specops.Decoder(tiny(), Careless()).generate(prompts(5), 4)

"""Drafters that read the target's hidden states."""

import pytest
import torch

import specops
from python_tests.decoding.heads import Eagle, Medusa
from python_tests.decoding.models import Oracle, Recorder, greedy, paths_of, prompts, tiny, tokens_of
from python_tests.ops.test_torch import DEVICES


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2"])
def test_a_drafter_gets_the_states_of_transformers_along_the_accepted_paths(model_type):
    class Collector(Oracle):
        observed_layers = (1, -1, 0)

        def observe_hidden(self, requests, states):
            for request, rows in zip(requests, states, strict=True):
                seen[request.index].append(rows)
                assert sum(map(len, seen[request.index])) == len(request.tokens) - 1

    model, batch, seen = tiny(model_type), prompts(1, 40), [[], []]
    answers = [greedy(model, prompt, 14) for prompt in batch]
    specops.Decoder(model, Collector([answers[0], answers[1][:5]])).generate(batch, 14)
    for prompt, answer, rows in zip(batch, answers, seen, strict=True):
        states = model(torch.tensor([prompt + answer[:-1]]), output_hidden_states=True).hidden_states
        torch.testing.assert_close(
            torch.cat(rows), torch.stack([states[i][0] for i in (1, -1, 0)], 1), atol=1e-4, rtol=1e-4
        )


def test_a_layer_that_the_model_lacks_is_refused():
    drafter = Oracle([])
    drafter.observed_layers = (3,)
    with pytest.raises(ValueError, match="each of observed_layers must be from -3 to 2, got 3"):
        specops.Decoder(tiny(), drafter)


def last_states(model, tokens):
    return model(torch.tensor([tokens], device=model.device), output_hidden_states=True).hidden_states[-1][0]


def decode(model, drafter):
    """Checks the text, and that some guesses were accepted; gives the text and the draft of each step."""
    batch, recorder = [[1], [2, 0, 5, 3, 3, 1]], Recorder(drafter)
    results = specops.Decoder(model, recorder).generate(batch, 30)
    assert tokens_of(results) == [greedy(model, prompt, 30) for prompt in batch]
    assert sum(result.steps for result in results) < 50
    return recorder.drafts


@pytest.mark.parametrize("device", DEVICES)
def test_medusa_heads_plug_in(device):
    model, choices = tiny(vocab_size=6).to(device), [[0, 0], [0, 1], [1, 0], [2, -1], [0, 1]]
    blocks = [torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.SiLU()).to(device) for _ in range(2)]
    for text, draft in decode(model, Medusa(blocks, model.lm_head.weight, choices)):
        state = last_states(model, text[:-1])[-1]
        (a, b, c), (x, y, _) = (model.lm_head(state + block(state)).topk(3).indices.tolist() for block in blocks)
        assert paths_of(draft) == [(a,), (a, x), (a, y), (b,), (b, x), (c,)]


@pytest.mark.parametrize("device", DEVICES)
def test_an_eagle_head_plugs_in(device):
    def predict(states, tokens):
        x = eagle.fuse(torch.cat([states, eagle.embedding[list(tokens)]], 1))
        q, k, v = eagle.qkv(x).chunk(3, 1)
        return x[-1] + (k @ q[-1] / 32**0.5).softmax(0) @ v

    model = tiny(vocab_size=6).to(device)
    eagle = Eagle(model)
    for text, draft in decode(model, eagle)[::4]:
        level, scored = [(0, (), last_states(model, text[:-1]))], []
        for _ in range(3):
            children = []
            for score, path, states in level:
                state = predict(states, (*text[1:], *path))
                best = model.lm_head(state).log_softmax(0).topk(3)
                pairs = zip(best.values.tolist(), best.indices.tolist(), strict=True)
                children += [(score + own, (*path, token), torch.cat([states, state[None]])) for own, token in pairs]
            level, scored = sorted(children, reverse=True)[:3], scored + children
        assert set(paths_of(draft)) == {path for _, path, _ in sorted(scored, reverse=True)[:11]}

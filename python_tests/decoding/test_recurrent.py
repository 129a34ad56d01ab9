"""Models with recurrent layers, on small random weights: a state that goes wrong shows in the logits."""

import itertools

import pytest
import torch

import specops
from python_tests.decoding.models import RECURRENT, Oracle, greedy, paths_of, prompts, tiny, tokens_of
from python_tests.decoding.test_model_drafter import CHAIN, TREE, drafts_of, logits_after
from python_tests.ops.test_torch import DEVICES
from specops.drafters.levels import LevelReader
from specops.runtime.graphs import Graphs


class WatchingOracle(Oracle):
    """Keeps the logits of every accepted node. None of its right tokens is its parent's first child."""

    def __init__(self, answers):
        super().__init__(answers)
        self.logits = [[] for _ in answers]

    def propose(self, requests):
        self.indices, self.drafts = [request.index for request in requests], super().propose(requests)
        return self.drafts

    def observe(self, emitted, logits):
        by_request = logits.split([1 + len(draft.tokens) for draft in self.drafts])
        for index, draft, tokens, rows in zip(self.indices, self.drafts, emitted, by_request, strict=True):
            paths = [(), *paths_of(draft)]
            nodes = [paths.index(tuple(tokens[:length])) for length in range(len(tokens))]
            assert all(node > parent + 1 for parent, node in itertools.pairwise(nodes))
            self.logits[index].append(rows[nodes])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", RECURRENT)
def test_200_steps_off_the_first_branch_give_the_tokens_and_logits_of_transformers(model_type, device):
    model, batch, expected = tiny(model_type).to(device), prompts(37, 2), []
    for prompt, count in zip(batch, (801, 50), strict=True):
        ids = torch.tensor([prompt], device=device)
        options = dict(max_new_tokens=count, do_sample=False, output_logits=True, return_dict_in_generate=True)
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        expected.append((output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits)))
    oracle = WatchingOracle([tokens for tokens, _ in expected])
    results = specops.Decoder(model, oracle).generate(batch, 801)
    assert results[0].steps == 200
    for result, rows, (tokens, logits) in zip(results, oracle.logits, expected, strict=True):
        assert result.tokens[: len(tokens)] == tokens and len(set(tokens[-50:])) > 5
        torch.testing.assert_close(torch.cat(rows)[: len(tokens) - 1], logits[1:], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("model_type", ["mamba2", "bamba"])
def test_the_limits_on_dt_hold_at_every_step(model_type):
    """transformers applies them only when it reads a text whole."""
    model, (prompt,) = tiny(model_type, time_step_limit=(0.02, 0.05)), prompts(9)
    expected = greedy(model, prompt, 12, use_cache=False)
    assert expected != greedy(tiny(model_type), prompt, 12, use_cache=False)
    assert tokens_of(specops.Decoder(model, Oracle([expected])).generate([prompt], 12)) == [expected]


@pytest.mark.parametrize("model_type", RECURRENT)
def test_a_draft_model_with_states_gives_each_child_the_token_of_its_rank(model_type):
    small = tiny(model_type)
    for text, draft in drafts_of(specops.ModelDrafter(small, tree=TREE), prompts(9, 10), count=3):
        for path, rank in zip(paths_of(draft), ranks_of(draft), strict=True):
            assert path[-1] == logits_after(small, [*text, *path[:-1]]).argsort(descending=True)[rank]


def ranks_of(draft):
    return [draft.parents[:node].count(parent) for node, parent in enumerate(draft.parents)]


def test_a_hybrid_that_drafts_for_itself_is_always_accepted():
    model = tiny("bamba")
    decoder = specops.Decoder(model, specops.ModelDrafter(model, tree=CHAIN))
    assert [result.steps for result in decoder.generate(prompts(3, 20), 29, temperature=1.3)] == [4, 4]


def test_a_draft_model_starts_again_when_its_text_goes_back():
    model, (text,) = tiny("qwen3_next"), prompts(12)
    reader = LevelReader(specops.Session(model), Graphs())
    for length in (12, 7, 7, 9):
        expected = model.model(torch.tensor([text[:length]])).last_hidden_state[:, -1]
        torch.testing.assert_close(reader.roots({0: text[:length]}, 1, 1), expected, rtol=1e-4, atol=1e-4)


def test_a_convolution_may_have_another_activation():
    model, (prompt,) = tiny("mamba", hidden_act="gelu"), prompts(9)
    expected = greedy(model, prompt, 12)
    assert tokens_of(specops.Decoder(model, Oracle([expected])).generate([prompt], 12)) == [expected]

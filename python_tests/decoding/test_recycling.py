import pytest
import torch

import specops
from python_tests.decoding.models import Recorder, paths_of, tiny, tokens_of
from python_tests.decoding.watching import bigram
from specops.drafters import recycling


@pytest.fixture(autouse=True)
def gpu_sized_trees(monkeypatch):
    monkeypatch.setitem(recycling.FREE_ROWS, "cpu", 60)


def test_a_tree_holds_each_tokens_likeliest_successors_in_order():
    table = torch.rand(12, 12).softmax(1)
    ranked, recorder = table.argsort(descending=True).tolist(), Recorder(recycling.RecyclingDrafter())
    specops.Decoder(bigram(table), recorder).generate([[3]], 30)
    assert not recorder.drafts[0][1].tokens and len(recorder.drafts[-1][1].tokens) == 31
    for text, draft in recorder.drafts:
        paths = [(text[-1], *path) for path in paths_of(draft)]
        for node, path in enumerate(paths):
            assert path[-1] == ranked[path[-2]][draft.parents[:node].count(draft.parents[node])]


@pytest.mark.parametrize("controller", [None, specops.controllers.tetris(5)])
def test_it_saves_steps_and_changes_no_token(controller):
    model, batch, options = tiny("qwen3_next", vocab_size=9), [[1, 2, 3], [4]], dict(temperature=0.5, seed=[3, 4])
    results = specops.Decoder(model, "recycle", controller=controller).generate(batch, 30, **options)
    assert tokens_of(results) == tokens_of(specops.Decoder(model, None).generate(batch, 30, **options))
    assert sum(result.steps for result in results) < 50

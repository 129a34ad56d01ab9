"""What a loop of one's own takes from us: `pack_trees`, `LookupDrafter`, and examples/engine.py on them."""

import subprocess
import sys

import pytest
import torch

import specops
from examples import engine
from python_tests.decoding.models import VOCABULARY, greedy, prompts, tiny
from specops import Draft, LookupDrafter, pack_trees
from specops.drafters.tree_size import TreeSizer


def test_trees_chunks_and_lone_roots_are_packed_together():
    drafts = [Draft.from_paths([[1], [2, 3], [2]]), Draft(), Draft(), Draft([4])]
    trees = pack_trees([[5], [6] * 40, [7], [8]], drafts, [9, 2, 0, 1])
    assert trees.tokens.tolist() == [5, 1, 2, 3, *[6] * 40, 7, 8, 4]
    assert trees.parents.tolist() == [-1, 0, 0, 2, *[-2] * 40, -1, -1, 0]
    assert trees.cu_nodes.tolist() == [0, 4, 44, 45, 47] and trees.chain.tolist() == [0, 1, 0, 0]
    assert trees.positions.tolist() == [9, 10, 10, 11, *range(2, 42), 0, 1, 2]
    assert trees.mask[:, 0].tolist() == [1, 3, 5, 13, *[0] * 40, 1, 1, 3] and trees.mask.shape[1] == 1
    assert trees.scored.tolist() == [0, 1, 2, 3, 43, 44, 45, 46] and trees.max_len == 3
    forgetful = specops.verify(torch.zeros(47, 9), trees.tokens, trees.parents, trees.cu_nodes, trees.max_len)
    assert forgetful[3].tolist() == [0, -2, 0, 0]
    unpacked = Draft.unpack(trees.tokens, trees.parents, trees.cu_nodes)[0]
    assert unpacked == drafts[0] == Draft([1, 2, 3], [-1, -1, 1])


@pytest.mark.parametrize(
    ("unread", "draft", "prefixes", "error", "message"),
    [
        ([5], [1, 2], [0], TypeError, r"drafts\[0\] must be a specops.Draft, got list"),
        ([], Draft(), [0], ValueError, r"unread\[0\] must hold a token"),
        ([5, 6], Draft([1]), [0], ValueError, "is a prefill chunk of 2 tokens"),
        ([5], Draft([1, 2], [0, 0]), [0], ValueError, r"Draft.parents\[0\]"),
        ([5], Draft([1] * 4096), [0], ValueError, "the number of tokens"),
        ([5], Draft([-1]), [0], ValueError, r"drafts\[0\].tokens\[0\]"),
        ([5], Draft(), [-1], ValueError, r"prefix_lens\[0\]"),
        ([5], Draft(), [], ValueError, "an entry a request"),
    ],
)
def test_packing_names_what_is_wrong(unread, draft, prefixes, error, message):
    with pytest.raises(error, match=message):
        pack_trees([unread], [draft], prefixes)


def test_a_draft_refuses_the_ops_parents():
    with pytest.raises(TypeError, match=r"Draft\.unpack"):
        Draft([5, 1, 2], torch.tensor([-1, 0, 0]))


def test_lookups_draft_without_transformers():
    code = """if True:
        import sys; sys.modules["transformers"] = None
        import specops, torch
        drafter = specops.LookupDrafter()
        drafter.add("a", [1, 2, 3, 4, 5] * 4 + [1])
        trees = specops.pack_trees([[1]], drafter.propose(["a"], [3]), [20])
        logits = torch.eye(6)[trees.tokens % 5 + 1]
        tokens = specops.verify(logits, trees.tokens, trees.parents, trees.cu_nodes, 5)[0]
        drafter.observe(tokens, logits)
        print(tokens.tolist(), drafter.propose(["a"])[0].tokens[0], "specops.decoding" in sys.modules)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "[[2, 3, 4, -1, -1]] 5 False\n", done.stderr


def test_a_request_removed_during_a_step_costs_the_others_nothing():
    drafter = LookupDrafter()
    for name in "ab":
        drafter.add(name, [5, 6, 7] * 4 + [5])
    rows = sum(1 + len(draft.tokens) for draft in drafter.propose("ab"))
    drafter.remove("a")
    drafter.observe([[6], [6, 7]], torch.zeros(rows, 8))
    drafter.add("a", [1])
    assert drafter.propose("b")[0].tokens[0] == 5 and len(drafter._auto.sequences) == 2


def test_the_lookup_drafter_names_what_is_wrong():
    drafter = LookupDrafter()
    drafter.add(0, [1, 2, 1])
    for call, error, message in [
        (lambda: drafter.add(0, [1]), ValueError, "added already"),
        (lambda: drafter.add(1, []), ValueError, "must hold a token"),
        (lambda: drafter.propose([1]), ValueError, "no request 1"),
        (lambda: drafter.propose([0, 0]), ValueError, "must all differ"),
        (lambda: drafter.observe([[2]], torch.zeros(1, 3)), RuntimeError, "must follow propose"),
        (lambda: drafter.propose([0]) and drafter.observe([], torch.zeros(9, 3)), ValueError, "needs 1 runs"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.fixture(params=[False, True], ids=["own head", "tied"])
def model(request, tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "CHUNK", 7)
    monkeypatch.setattr(TreeSizer, "choose", lambda self, roots, chances: len(chances))  # not by the clock
    model = tiny(tie_word_embeddings=request.param, attention_bias=request.param).to(torch.bfloat16)
    model.save_pretrained(tmp_path)
    return type(model).from_pretrained(tmp_path, dtype=torch.float32)


def test_the_example_engine_gives_transformers_tokens_and_a_seeds_text(model, tmp_path, monkeypatch):
    asked, stop, verify, longest = prompts(1, 30, 8, 15, 22, 3), VOCABULARY - 1, specops.verify, []
    monkeypatch.setattr(specops, "verify", lambda *a, **k: (longest.append(max((r := verify(*a, **k))[2])), r)[1])
    requests = [engine.Request(prompt, 60, temperature=0.3 * (at % 2), seed=at) for at, prompt in enumerate(asked)]
    running = engine.Engine(tmp_path, [stop], pages=24)  # room for three at once
    running.model.caches.fill_(torch.nan)
    for request in requests[:-1]:
        running.add(request)
    ended = [each for _ in range(5) for each in running.step()]
    running.add(requests[-1])
    assert {*ended, *running.run()} == {*requests} and sorted(running.free) == [*range(24)]
    assert max(longest) > 1 and running.step() == []

    for at, request in enumerate(requests):
        if request.temperature:
            options = dict(temperature=request.temperature, seed=at, stop_tokens=[stop], use_generation_config=False)
            expected = specops.Decoder(model, None).generate([request.prompt], 60, **options)[0].tokens
        else:
            expected = greedy(model, request.prompt, 60, eos_token_id=stop)
        assert request.output == expected


@pytest.mark.parametrize(("further", "is_timed"), [([], True), ([[-1]], True), ([[4]], False)])
def test_a_padded_step_is_timed_and_one_with_a_chunk_is_not(further, is_timed):
    drafter = specops.LookupDrafter()
    drafter.add("a", [1, 2])
    for token in range(3, 7):
        drafter.propose(["a"], [1])
        drafter.observe([[token], *further], torch.zeros(3, 9))
    assert drafter._auto.sizer.is_timed == is_timed

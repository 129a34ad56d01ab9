"""`block_tree_mask`, and the examples that are built on it. The oracles use dense masks and no cache."""

import itertools
import math
import random

import pytest
import torch

import specops
from examples import block_layouts, diffusion_ssd, parallel_drafts
from examples.block_layouts import Reader, nodes_of
from python_tests.adapters.converting import assert_never_waits
from python_tests.ops.cases import ints
from python_tests.ops.test_attention_windows import keys_of
from python_tests.ops.test_torch import DEVICES
from specops.blocks import block_tree_mask
from specops.reference._shared import unpack_bits
from specops.testing import audit

# Each paper's nodes, then a node's position after the prefix, and whether node `a` sees node `b`.
TREE = [(0,), (1,), (0, 0), (0, 1), (1, 0), (0, 1, 0)]
PAPERS = {
    "pard": (block_layouts.pard(3, 4), range(6), lambda a: a, lambda a, b: b <= a),
    "falcon": (
        block_layouts.falcon([-1, -1, 0, 0, 1, 3], 2), list(itertools.product(TREE, range(2))),
        lambda a: 2 * (len(a[0]) - 1) + a[1], lambda a, b: a[0][: len(b[0])] == b[0],
    ),
    "tidar": (  # (j, None) is draft j, and (j, i) is mask i of the block for a run that ends at draft j
        block_layouts.tidar(6, 6), [(j, None) for j in range(6)] + list(itertools.product(range(6), range(6))),
        lambda a: a[0] if a[1] is None else a[0] + 1 + a[1],
        lambda a, b: b[0] <= a[0] if b[1] is None else a[1] is not None and a[0] == b[0],
    ),
    "diffuspec": (block_layouts.diffuspec(4, 33), range(37), lambda a: a, lambda a, b: True),
    "ssd": (block_layouts.ssd(3, 7), range(21), lambda a: a % 7, lambda a, b: a // 7 == b // 7),
}  # fmt: skip


@pytest.mark.parametrize("window", [0, 1, 3, 8])
@pytest.mark.parametrize("paper", PAPERS)
def test_a_layout_is_its_papers_mask(paper, window):
    (layout, nodes, position, sees), prefix = PAPERS[paper], 5
    positions = torch.tensor([*range(prefix), *(prefix + position(node) for node in nodes)])
    expected = torch.tensor([[True] * prefix + [sees(a, b) for b in nodes] for a in nodes])
    expected &= (positions[prefix:, None] - positions).abs() < (window or math.inf)
    mask, depth, windows = block_tree_mask(*nodes_of(layout), len(nodes), window=window)
    assert torch.equal(prefix + depth, positions[prefix:])
    assert torch.equal(keys_of(specops, prefix, len(nodes), mask, windows=windows), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_requests_padding_and_invalid_nodes_stay_apart(device):
    parents, joined = ints([-1, 0, 0, 2, -1, 0, -1, 0, -1, 0]), torch.tensor([0, 1, 1, 1, 1, 0, 0, 1, 1, 1]).bool()
    results = block_tree_mask(*(t.to(device) for t in (parents, joined, ints([0, 4, 4, 6, 8]))), 4, window=5)
    assert [each.flatten().tolist() for each in results] == [
        [3, 3, 0, 0, 0, 0, 3, 3, 0, 0], [0, 1, -1, -1, -1, -1, 0, 1, 0, 0], [6, 5, 0, 0, 0, 0, 6, 5, 0, 0],
    ]  # fmt: skip


@pytest.mark.parametrize("rows", [0, 2])
def test_a_batch_of_no_requests(rows):
    mask, depth, windows = block_tree_mask(ints([-1, 0])[:rows], torch.ones(rows).bool(), ints([0]), 2, window=3)
    assert (mask.tolist(), depth.tolist(), windows.tolist()) == ([[0]] * rows, [0] * rows, [0] * rows)


def test_wild_values_stay_in_bounds():
    rng = random.Random(0)
    for _ in range(100):
        parents, cu_nodes = (ints([rng.choice([*range(-2, 8), 2**31 - 1]) for _ in range(n)]) for n in (6, 3))
        mask, depth, _ = block_tree_mask(parents, torch.rand(6) < 0.5, cu_nodes, 4, window=2)
        assert not unpack_bits(mask)[depth < 0].any()


def test_it_never_waits_for_the_host():
    assert_never_waits(block_tree_mask, *nodes_of(block_layouts.tidar(2, 3)), 8, window=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(parents=[-1, 0]), "parents must be a tensor, got list"),
        (dict(joined=ints([0, 1])), "joined must be torch.bool, got torch.int32"),
        (dict(joined=torch.tensor([False])), r"joined must have the shape of parents, got \[1\]"),
        (dict(cu_nodes=ints([[0, 2]])), r"cu_nodes must have one dimension, got \[1, 2\]"),
        (dict(cu_nodes=ints([])), r"cu_nodes must have B \+ 1 entries, got 0"),
        (dict(cu_nodes=ints([0, 2]).to("meta")), "cu_nodes must be on the device of parents, got meta"),
        (dict(window=-1), "window must be from 0"),
        (dict(max_nodes=4097), "max_nodes must be"),
    ],
)
def test_bad_input_is_refused(change, message):
    good = dict(parents=ints([-1, 0]), joined=torch.tensor([False, True]), cu_nodes=ints([0, 2]), max_nodes=2)
    with pytest.raises(ValueError, match=message):
        block_tree_mask(**good | change)


MASK, END, PROMPT = 4, 3, [0, 2, 1, 1, 0, 2]


class Tiny:
    """Two random attention layers, the second under a window. Of so few tokens, drafts are often right by chance."""

    def __init__(self, seed, window):
        torch.manual_seed(seed)
        self.tokens, self.positions, self.head = torch.randn(5, 16), torch.randn(200, 16), torch.randn(16, MASK) / 4
        self.layers = [(torch.randn(16, 48) / 3, each) for each in (0, window)]

    def __call__(self, tokens, positions, attend):
        x = self.tokens[tokens] + self.positions[positions]
        for layer, (weight, window) in enumerate(self.layers):
            x = x + attend(layer, *(x @ weight).view(-1, 3, 2, 8).unbind(1), window).flatten(1)
        return torch.nn.functional.pad(x @ self.head, (0, 1), value=-math.inf)

    def dense(self, causal, bidirectional=()):
        """The logits of a causal text that a bidirectional block follows."""
        tokens = torch.tensor([*causal, *bidirectional])
        at = torch.arange(len(tokens))

        def attend(layer, q, k, v, window):
            sees = ((at <= at[:, None]) | (at[:, None] >= len(causal))) & (
                (at - at[:, None]).abs() < (window or math.inf)
            )
            by_head = (each.transpose(0, 1) for each in (q, k, v))
            return torch.nn.functional.scaled_dot_product_attention(*by_head, sees).transpose(0, 1)

        return self(tokens, at, attend)


@pytest.fixture(params=[0, 3], ids=["no window", "window"])
def models(request):
    return Tiny(0, request.param), Tiny(1, request.param)


@pytest.fixture(params=[{}, dict(temperature=torch.ones(1), seeds=ints([7], torch.int64))], ids=["greedy", "sampled"])
def sampling(request):
    return request.param


def check_steps(steps, target, sampling, drafts_after):
    """Each step gives plain decoding's tokens, and as many as the drafts that the oracle expects would allow."""
    text, last, lengths = PROMPT, None, set()
    for new in itertools.islice(steps, 20):
        expected = []
        for draft in [*drafts_after(text, last), None]:
            root = target.dense(text + expected)[-1:], ints([0]), ints([-1]), ints([0, 1])
            position = ints([len(text + expected) - 1])
            expected.append(int(specops.verify(*root, 1, positions=position, **sampling)[0]))
            if expected[-1] != draft:
                break
        assert new == expected
        text, last, lengths = text + new, new, lengths | {len(new)}
    assert len(lengths) > 1


def test_pard_gives_the_plain_text(models, sampling):
    target, drafter = models
    steps = parallel_drafts.pard(Reader(target, 200), Reader(drafter, 200), PROMPT, MASK, 3, **sampling)
    check_steps(steps, target, sampling, lambda text, _: drafter.dense([*text, MASK, MASK])[-3:].argmax(1).tolist())


def test_tidar_gives_the_plain_text(models, sampling):
    def drafts_after(text, last):
        return models[0].dense(text[:-1], [MASK] * 4)[-3:].argmax(1).tolist() if last else []

    check_steps(
        parallel_drafts.tidar(Reader(models[0], 200), PROMPT, MASK, 4, **sampling), models[0], sampling, drafts_after
    )


def bigram(text, token):
    return -float((3 * text[-1] + token) % 4)


def test_diffuspec_gives_the_plain_text(models, sampling):
    (target, drafter), rules = models, [parallel_drafts.DraftLength(2, 5, 2) for _ in "ab"]
    raw = []

    def drafts_after(text, last):
        count = rules[1].after(len(list(itertools.takewhile(END.__ne__, raw))), len(last) - 1) if last else 5
        logits = drafter.dense([], text + [MASK] * count)[-count:]
        raw[:] = logits.argmax(1).tolist()
        return parallel_drafts.search_path(logits.log_softmax(1), text, bigram, END)

    readers = Reader(target, 200), Reader(drafter, 200)
    steps = parallel_drafts.diffuspec(*readers, PROMPT, MASK, END, bigram, rules[0], **sampling)
    check_steps(steps, target, sampling, drafts_after)


@pytest.mark.parametrize("name", ["pard", "tidar", "diffuspec"])
def test_the_parallel_drafts_pass_the_audit(name):
    def text_of(seed):
        readers = [Reader(model, 32) for model in (target, drafter)[: 1 if name == "tidar" else 2]]
        more = (END, bigram, parallel_drafts.DraftLength(2, 3, 2)) if name == "diffuspec" else (3,)
        sampling = dict(temperature=torch.ones(1), seeds=seed)
        steps = getattr(parallel_drafts, name)(*readers, PROMPT, MASK, *more, **sampling)
        return [*itertools.islice(itertools.chain.from_iterable(steps), 3)]

    target, drafter = Tiny(0, 0), Tiny(1, 0)
    report = audit(
        lambda step: torch.tensor([*map(text_of, step.seeds[:, None])]), drawn="fixed", parents=[-1], length=3,
        samples=300, target=[1] * MASK, draft=[1] * MASK,
        law=lambda _, text: target.dense([*PROMPT, *text])[-1, :MASK].softmax(0),
    )  # fmt: skip
    assert report, str(report)


def test_a_wide_beam_finds_the_best_path():
    torch.manual_seed(0)
    logprobs = torch.randn(4, 4).index_fill(1, torch.tensor(END), -99).log_softmax(1)

    def score(path):
        return sum(0.3 * logprobs[i, x] + 0.7 * bigram([2, *path[:i]], x) for i, x in enumerate(path))

    best = list(max(itertools.product(range(3), repeat=4), key=score))
    assert parallel_drafts.search_path(logprobs, [2], bigram, END, beams=27, weight=0.3, mass=2) == best
    assert best != logprobs.argmax(1).tolist()


@pytest.mark.parametrize(("options", "path"), [({}, [1, END]), (dict(mass=0.5), [0, END]), (dict(most=1), [0, END])])
def test_the_search_keeps_to_the_likely_tokens_and_stops_at_the_end(options, path):
    logprobs = torch.tensor([[0.6, 0.25, 0.14, 0.01], [0.9, 0.04, 0.04, 0.02], [0.7, 0.1, 0.1, 0.1]]).log()

    def ngram(text, token):
        return [-9, -5, 0, -20][token] if len(text) == 1 else -9 * (token != END)

    assert parallel_drafts.search_path(logprobs, [0], ngram, END, **options) == path


def test_the_draft_length_follows_its_formula():
    rule = parallel_drafts.DraftLength(least=4, most=20, step=5)
    assert [rule.after(*seen) for seen in [(2, 0), (20, 21), (7, 0), (30, 60)]] == [4, 15, 8, 20]


@pytest.mark.parametrize(("cached", "span"), [(0, 16), (6, 4)])
def test_ssd_gives_the_stepwise_text(models, cached, span):
    model, texts = models[0], [PROMPT[cached:] + [MASK] * 16]
    while MASK in (text := texts[-1].copy()):
        confidence, tokens = model.dense(PROMPT[:cached], text)[cached:].softmax(1).max(1)
        start = text.index(MASK) - (text.index(MASK) - len(PROMPT[cached:])) % span
        position = max((at for at in range(start, start + span) if text[at] == MASK), key=confidence.__getitem__)
        text[position] = int(tokens[position])
        texts.append(text)
    reader = Reader(model, 200)
    reader.commit(PROMPT[:cached])
    steps = [texts.index(text) for text in diffusion_ssd.ssd(reader, texts[0], MASK, 3, span)]
    assert steps[-1] == 16
    assert torch.tensor(steps).diff().max() > 2

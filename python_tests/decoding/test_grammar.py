"""Real XGrammar matchers: over one tree, and in the loop."""

import json
import random

import pytest
import torch

import specops
from python_tests.decoding.models import tiny
from python_tests.ops.cases import bounds, ints, random_parents
from python_tests.ops.test_torch import DEVICES

xgrammar = pytest.importorskip("xgrammar")
jsonschema = pytest.importorskip("jsonschema")

PIECES = ["<end>", *map(chr, range(32, 127)), '{"', '": ', '", "', '"}', "name", "tags", "true", "false", "]}", '": "']
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[a-z]{1,6}$"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["red", "green", True]}, "minItems": 3, "maxItems": 6},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}


def compiler(vocabulary=None):
    return xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(PIECES, vocab_size=vocabulary, stop_token_ids=[0]))


@pytest.fixture(scope="module")
def grammar():
    return compiler().compile_json_schema(SCHEMA, any_whitespace=False)


def mask_after(grammar, text):
    """From a fresh matcher."""
    matcher, mask = xgrammar.GrammarMatcher(grammar), torch.zeros(1, 4, dtype=torch.int32)
    if (
        all(not matcher.is_terminated() and matcher.accept_token(token) for token in text)
        and not matcher.is_terminated()
    ):
        matcher.fill_next_token_bitmask(mask)
    return mask[0]


@pytest.mark.parametrize("seed", range(8))
def test_each_nodes_mask_is_that_of_its_own_path_and_the_matchers_do_not_move(seed):
    rng, grammar = random.Random(seed), compiler().compile_regex("a(ab|b)*")
    a, b = PIECES.index("a"), PIECES.index("b")
    matchers = [xgrammar.GrammarMatcher(grammar), None, None, xgrammar.GrammarMatcher(grammar)]
    assert matchers[3].accept_token(a)
    trees = [random_parents(count, rng) for count in (40, 2, 0, 40)]
    tokens = [rng.choices([a, b, 0, -1], [6, 6, 1, 0.3], k=len(tree)) for tree in trees]
    packed = ints([*sum(tokens, []), 0]), ints([*sum(trees, []), 0]), bounds(map(len, trees))  # noqa: RUF017
    allowed = specops.grammar_mask(matchers, *packed, len(PIECES))
    for request, first, before in ((0, 0, []), (3, 42, [a])):
        texts = [before]
        for parent, token in zip(trees[request][1:], tokens[request][1:], strict=True):
            texts.append([*texts[parent], token % len(PIECES)])
        assert torch.equal(allowed[first : first + 40], torch.stack([mask_after(grammar, text) for text in texts]))
    assert allowed[[40, 41, 82]].tolist() == [[-1] * 4, [-1] * 4, [0] * 4]
    assert torch.equal(specops.grammar_mask(matchers, *packed, len(PIECES)), allowed)


def test_the_longest_chain():
    matcher, chain = xgrammar.GrammarMatcher(compiler().compile_regex("a*")), torch.arange(4096) - 1
    allowed = specops.grammar_mask([matcher], ints([PIECES.index("a")] * 4096), chain, ints([0, 4096]), len(PIECES))
    assert allowed[-1].any()
    assert (allowed == allowed[0]).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("temperature", [0, 1.5])
def test_the_loop_writes_valid_json_while_it_speculates(grammar, temperature, device):
    model = tiny(vocab_size=len(PIECES)).to(device)
    prompts, options = [[5, 6, 7], [9], [8, 8], [4]], dict(temperature=temperature, seed=[1, 2, 3, 4], stop_tokens=[])
    grammars = [grammar, grammar, None, grammar]
    plain = specops.Decoder(model, None).generate(prompts, 120, grammar=grammars, **options)

    class Guesser(specops.Drafter):
        """The right tokens, behind a sibling that the grammar mostly forbids, and going on past the end."""

        def propose(self, requests):
            rests = [plain[r.index].tokens[len(r.tokens) - r.prompt_length :][:4] for r in requests]
            return [specops.Draft([9, 9, *rest, 9], [-1, 0, -1, *range(2, 2 + len(rest))]) for rest in rests]

    for drafter in ("auto", tiny(seed=1, vocab_size=len(PIECES)).to(device), Guesser()):
        results = specops.Decoder(model, drafter).generate(prompts, 120, grammar=grammars, **options)
        assert [result.tokens for result in results] == [result.tokens for result in plain]
    for result in results[:2] + results[3:]:
        assert result.tokens[-1] == 0
        jsonschema.validate(json.loads("".join(PIECES[token] for token in result.tokens[:-1])), SCHEMA)
        assert result.steps < len(result.tokens) / 3
    assert len(results[2].tokens) == 120


def test_a_wrong_grammar_is_refused_by_name(grammar):
    decoder = specops.Decoder(tiny(vocab_size=len(PIECES)), None)
    with pytest.raises(TypeError, match=r"grammar must be an xgrammar\.CompiledGrammar, got dict"):
        decoder.generate([[1]], 5, grammar=SCHEMA)
    with pytest.raises(ValueError, match="grammar must be compiled with the model's vocab_size=106, got 128"):
        decoder.generate([[1]], 5, grammar=compiler(128).compile_regex("a"))
    with pytest.raises(ValueError, match="grammar must be one grammar, or one for each of the 1 prompts, got 2"):
        decoder.generate([[1]], 5, grammar=[grammar, None])
    with pytest.raises(ValueError, match="matchers must have B=1 entries, got 0"):
        specops.grammar_mask([], ints([0]), ints([-1]), ints([0, 1]), 9)
    with pytest.raises(ValueError, match="cu_nodes must rise from 0 to at most T=1"):
        specops.grammar_mask([None], ints([0]), ints([-1]), ints([0, 2]), 9)
    with pytest.raises(ValueError, match="vocabulary=9"):
        specops.grammar_mask([xgrammar.GrammarMatcher(grammar)], ints([0]), ints([-1]), ints([0, 1]), 9)

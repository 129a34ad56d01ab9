"""Random checkpoints that `dflash` and `speculators` have saved, against those packages' own forward."""

import json

import pytest
import torch

import specops
from python_tests.decoding.models import VOCABULARY, tiny, transformers
from python_tests.published.blocks import BLOCK, RANK, assert_drafts_like, layer_fields, randomise

SLIDING = dict(layer_types=["sliding_attention", "full_attention"], use_sliding_window=True, sliding_window=6)
YARN = dict(rope_parameters=dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16, rope_theta=100.0))
SECOND = dict(conv_kernel_size=3, conv_group_size=8, selector_rank=RANK, selector_top_k=5)
SCALES = dict(input_embedding_scale=2.5, output_multiplier=1.5, final_logit_softcapping=3.0)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    tiny("qwen3", num_hidden_layers=6).save_pretrained(folder := tmp_path_factory.mktemp("target"))
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def of_dflash(folder, target, is_second, nested=None, **fields):
    from dflash import model as source

    own = dict(mask_token_id=5, block_size=BLOCK) | (dict(target_layer_ids=[3, 0, 5]) if nested is None else nested)
    config = transformers.Qwen3Config(
        **layer_fields(target, **fields), num_target_layers=6, dflash_config=own | (SECOND if is_second else {})
    )
    model = randomise((source.DFlash2DraftModel if is_second else source.DFlashDraftModel)(config))
    model.save_pretrained(folder)

    def authors(text, states):
        block = torch.tensor([[text[-1], *[model.mask_token_id] * (BLOCK - 1)]])
        hidden = model(
            position_ids=torch.arange(len(text) - 1 + BLOCK)[None],
            noise_embedding=source._raw_input_embeddings(target, block, own.get("input_embedding_scale", 1)),
            target_hidden=source.extract_context_feature(states, model.target_layer_ids),
        )
        if is_second:
            return hidden[0], model.propose(hidden[:, 1:], block[:, 0], target.lm_head, 0)[0][0].tolist()
        return hidden[0], model.compute_logits(hidden[0, 1:], target.lm_head).argmax(1).tolist()

    return authors


@pytest.mark.parametrize("is_second", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        dict(nested=SCALES, attention_bias=True, **YARN),
        SLIDING,
        SLIDING | dict(is_causal=False),
        dict(is_causal=True),
    ],
    ids=["plain", "scales, biases and default layers", "sliding", "sliding both ways", "causal"],
)
def test_dflash(is_second, fields, target, tmp_path):
    authors = of_dflash(tmp_path, target, is_second, **fields)
    assert_drafts_like(authors, specops.load_drafter(tmp_path, target, tree="chain"), target)


def of_speculators(folder, target, kind, tokens=VOCABULARY, layers=None, **fields):
    import speculators

    config = transformers.Qwen3Config(**layer_fields(target, **layers or {}))
    options = dict(
        verifier_name_or_path=target.name_or_path, draft_vocab_size=tokens, block_size=BLOCK, mask_token_id=5
    )
    options |= dict(target_layer_ids=[1, 3, 4], draft_attn_impl="eager", markov_rank=RANK, **SECOND)
    rows = torch.randperm(VOCABULARY)[:tokens].sort().values
    is_kept = torch.zeros(VOCABULARY, dtype=torch.bool).index_fill(0, rows, True)
    model = getattr(speculators, f"{kind}DraftModel").from_training_args(
        config, is_kept, rows - torch.arange(tokens), **options | fields
    )
    randomise(model).load_verifier_weights()
    model.save_pretrained(folder)

    def authors(text, states):
        after, first = 2 * BLOCK, int(not model.config.sample_from_anchor)
        joined = torch.cat([states[layer] for layer in model.target_layer_ids], 2)
        ids, joined = torch.tensor([text + [0] * after]), torch.nn.functional.pad(joined, (0, 0, 0, after + 1))
        is_anchor = (torch.arange(ids.shape[1]) == len(text) - 1)[None]
        hidden, logits, *_ = model._backbone_forward(joined, ids, is_anchor, joined[..., :32], ids * 0, max_anchors=1)
        chain = text[-1:]
        for row in range(first, BLOCK):
            own, previous, scores, choices = (
                hidden[:, row : row + 1],
                torch.tensor([chain[-1:]]),
                logits[:, row : row + 1],
                rows,
            )
            if kind == "DFlash2":
                choices, scores = model.candidate_selector.select(scores, own, previous)
            elif kind == "DSpark":
                scores = scores + model.markov_head.block_bias(prev_token_ids=previous, hidden_states=own)
            chain.append(int(choices.flatten()[scores.argmax()]))
        return hidden[0], chain[1:]

    return authors


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("DFlash", {}),
        ("DFlash", dict(tokens=20, layers=SLIDING)),
        ("DFlash", dict(sample_from_anchor=True, layers=SLIDING, sliding_window_non_causal=True)),
        ("DFlash2", {}),
        ("DFlash2", dict(layers=SLIDING)),
        ("DSpark", {}),
        ("DSpark", dict(tokens=20, layers=YARN)),
        ("DSpark", dict(sample_from_anchor=False)),
    ],
)
def test_speculators(kind, fields, target, tmp_path):
    authors = of_speculators(tmp_path, target, kind, **fields)
    assert_drafts_like(authors, specops.load_drafter(tmp_path, target, tree="chain"), target)


@pytest.mark.parametrize("shift", [-1, 1])
@pytest.mark.parametrize("package", ["dflash", "speculators"])
def test_a_layer_index_that_is_off_by_one_shows(package, shift, target, tmp_path):
    authors = of_dflash(tmp_path, target, False) if package == "dflash" else of_speculators(tmp_path, target, "DFlash")
    config = json.loads((path := tmp_path / "config.json").read_text())
    (config.get("aux_hidden_state_layer_ids") or config["dflash_config"]["target_layer_ids"])[0] += shift
    path.write_text(json.dumps(config))
    with pytest.raises(AssertionError, match="Tensor-likes are not close"):
        assert_drafts_like(authors, specops.load_drafter(tmp_path, target, tree="chain"), target)

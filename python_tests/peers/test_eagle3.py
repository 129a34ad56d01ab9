"""EAGLE-3 as `speculators` saves it, against that package's own forward."""

import pytest
import torch

import specops
from python_tests.decoding.models import VOCABULARY, tiny
from python_tests.published.serial_models import SHAPE, assert_drafts_as, llama

WINDOWED = dict(use_sliding_window=True, sliding_window=5, layer_types=["full_attention", "sliding_attention"])
VARIANTS = {
    "llama": ("llama", {}, dict(draft_vocab_size=40)),
    "normed": ("llama", dict(attention_bias=True), dict(norm_before_residual=True, norm_before_fc=True)),
    "3.1": ("qwen3", {}, dict(fc_norm=True, norm_output=True, eagle_aux_hidden_state_layer_ids=[8, 0, 3, 5])),
    "two layers": ("qwen3", dict(num_hidden_layers=2), dict(draft_vocab_size=40)),
    "windowed": ("qwen3", dict(num_hidden_layers=2, **WINDOWED), {}),
}


def saved(folder, model_type, layer_options, options):
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

    layers = tiny(model_type, **dict(num_hidden_layers=1) | layer_options).config
    config = Eagle3SpeculatorConfig(transformer_layer_config=layers, **dict(draft_vocab_size=VOCABULARY) | options)
    model, tokens = Eagle3DraftModel(config).eval().requires_grad_(False), torch.arange(VOCABULARY)
    for parameter in model.parameters():
        parameter.normal_(*(0, 0.15) if parameter.dim() == 2 else (1, 0.2))
    model.fc.weight /= 1 if config.fc_norm or config.norm_before_fc else 20
    if model.d2t is not None:
        tokens = torch.randperm(VOCABULARY)[: len(model.d2t)].sort().values
        model.load_vocab_mappings(torch.isin(torch.arange(VOCABULARY), tokens), tokens - torch.arange(len(tokens)))
    model.save_pretrained(folder)
    heard = []
    model.lm_head.register_forward_hook(lambda module, inputs, logits: heard.append((inputs[0][0], logits[0])))

    def reference(output, text, features):
        """It is made for training: at each of its steps, row `t` has gone one token further down the text."""
        entries, rows = config.eagle_aux_hidden_state_layer_ids or [2, 4, 5], len(text) - 1
        states, ids = torch.cat([output.hidden_states[each][:, :rows] for each in entries], 2), torch.tensor([text[1:]])
        with torch.compiler.set_stance("force_eager"):
            model(states, ids, torch.zeros_like(ids), ttt_steps=1 + len(features))
        hidden, logits = (each[rows - 1 - len(features)] for each in heard[-1])
        return hidden, torch.full([VOCABULARY], -torch.inf).scatter(0, tokens, logits), hidden

    return reference


@pytest.mark.parametrize("name", VARIANTS)
def test_it_gives_the_states_and_the_trees_of_speculators(name, tmp_path):
    reference = saved(tmp_path, *VARIANTS[name])
    shape = SHAPE | {"depth": 1} if name == "windowed" else SHAPE  # its window stays put as it drafts. vLLM's moves
    assert_drafts_as(reference, llama(), specops.load_drafter(tmp_path, llama(), **shape))

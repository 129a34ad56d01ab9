"""What `specops train --kind dspark` writes, as `speculators` loads and runs it."""

import pytest
import torch

from python_tests.decoding.models import VOCABULARY, prompts, tiny, transformers
from python_tests.training.networks import BLOCK, REDUCED, block_logprobs, saved_at_random


@pytest.mark.parametrize("size", [REDUCED, VOCABULARY])
@torch.no_grad()
def test_speculators_loads_every_weight_and_predicts_what_the_training_network_does(size, tmp_path):
    import speculators
    from safetensors.torch import load_file

    tiny(num_hidden_layers=4).save_pretrained(tmp_path / "target")
    target = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "target", attn_implementation="eager")
    learner = saved_at_random(tmp_path, target, size)
    config = speculators.SpeculatorModelConfig.from_pretrained(tmp_path)
    config.transformer_layer_config._attn_implementation = "eager"
    model = speculators.SpeculatorModel.from_pretrained(tmp_path, config=config).float()
    assert type(model) is speculators.DSparkDraftModel
    stored, loaded = load_file(tmp_path / "model.safetensors"), model.state_dict()
    borrowed = ["embed_tokens", "verifier_lm_head", "verifier_norm", "lm_head"]
    assert loaded.keys() - stored.keys() == {f"{name}.weight" for name in borrowed}
    assert all(torch.equal(loaded[name], each.to(loaded[name].dtype)) for name, each in stored.items())

    model.embed_tokens.weight[:] = target.get_input_embeddings().weight  # it had rounded them
    torch.testing.assert_close(model.lm_head.weight, target.lm_head.weight, rtol=0.01, atol=0)
    tokens = torch.tensor(prompts(60))
    states = target(tokens, output_hidden_states=True).hidden_states
    joined = torch.cat([states[layer] for layer in model.target_layer_ids], 2)
    for root in (1, 20, 50):
        is_anchor = (torch.arange(60) == root)[None]
        arguments = joined, tokens, is_anchor, states[-1], torch.zeros_like(tokens)
        hidden, logits, *_ = model._backbone_forward(*arguments, max_anchors=1)
        bias = model.markov_head.block_bias(prev_token_ids=tokens[:, root : root + BLOCK], hidden_states=hidden)
        ours = block_logprobs(learner, tokens[0, : root + 1].tolist(), tokens[0, root + 1 :][:BLOCK].tolist())
        theirs = (logits + bias)[0].log_softmax(1)[:, learner.vocab]  # so the other tokens have no chance
        torch.testing.assert_close(theirs, ours, rtol=0, atol=0.06)  # it is stored in bfloat16

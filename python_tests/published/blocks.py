"""Random block drafters for tiny targets, and a way to compare their drafts with their authors'."""

import json
import random

import torch
from safetensors.torch import save_file

import specops
from python_tests.decoding.models import greedy, prompts, tokens_of
from specops.drafters.base import Wrapper

BATCH, BLOCK, RANK = prompts(1, 14, 6), 4, 8
LAYERS = dict(num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, head_dim=16, intermediate_size=40)


def layer_fields(target, **changes):
    return dict(vocab_size=target.config.vocab_size, hidden_size=target.config.hidden_size, **LAYERS) | changes


def randomise(module):
    """Norms and filters start at values that hide faults."""
    for name, parameter in module.named_parameters():
        if "verifier" not in name:
            parameter.data.normal_(1 if "norm" in name else 0, 0.3)
    return module.eval()


def saved(folder, target, kind="dspark", rows=None, layers=None, **fields):
    """A checkpoint in the format of `speculators`. With `rows`, it has a head of its own for those tokens."""
    size, vocabulary, generator = target.config.hidden_size, target.config.vocab_size, torch.Generator().manual_seed(2)
    config = dict(speculators_model_type=kind, block_size=BLOCK, mask_token_id=2, aux_hidden_state_layer_ids=[0, 2])
    config |= dict(transformer_layer_config=layer_fields(target, **layers or {}), markov_rank=RANK, selector_rank=RANK)
    shapes = {"fc.weight": (size, 2 * size), "hidden_norm.weight": (size,), "norm.weight": (size,)}
    own = {"self_attn.q_proj": (64, size), "self_attn.k_proj": (32, size), "self_attn.v_proj": (32, size)}
    own |= {"self_attn.o_proj": (size, 64), "self_attn.q_norm": (16,), "self_attn.k_norm": (16,)}
    own |= {"mlp.gate_proj": (40, size), "mlp.up_proj": (40, size), "mlp.down_proj": (size, 40)}
    own |= {"input_layernorm": (size,), "post_attention_layernorm": (size,)}
    shapes |= {f"layers.{index}.{name}.weight": shape for index in range(2) for name, shape in own.items()}
    if kind == "dspark":
        shapes["markov_head.markov_w1.weight"] = vocabulary, RANK
        shapes["markov_head.markov_w2.weight"] = len(rows) if rows else vocabulary, RANK
    if kind == "dflash2":
        shapes |= {f"candidate_selector.{end}_codebook": (vocabulary, RANK) for end in ("predecessor", "successor")}
        shapes["candidate_selector.hidden_projection.weight"] = RANK, size
        for prefix in (f"layers.{index}.{half}_conv" for index in range(2) for half in ("attention", "mlp")):
            shapes |= {f"{prefix}.base_kernel": (2, 2, size), f"{prefix}.kernel_projection.weight": (size // 4, size)}
    shapes |= {"lm_head.weight": (len(rows), size)} if rows else {}
    tensors = {key: 0.3 * torch.randn(shape, generator=generator) + ("norm" in key) for key, shape in shapes.items()}
    tensors |= {"d2t": torch.tensor(rows) - torch.arange(len(rows))} if rows else {}
    save_file(
        {key: each.bfloat16() if key != "d2t" else each for key, each in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


class Steered(Wrapper):
    """Keeps each text with the drafter's hidden states and draft. The target gets a chain that is partly right."""

    def __init__(self, drafter, answers):
        super().__init__(drafter)
        self.answers, self.seen, self.rng, read = answers, [], random.Random(0), drafter.hidden_states

        def hidden_states(requests):
            self.hidden = read(requests)
            return self.hidden

        drafter.hidden_states = hidden_states

    def propose(self, requests):
        self.hidden = ()
        drafts = super().propose(requests)
        self.seen += [(each.tokens.copy(), *rest) for each, *rest in zip(requests, self.hidden, drafts, strict=False)]
        rights = [self.answers[each.index][len(each.result.tokens) :][: self.rng.randrange(4)] for each in requests]
        return [specops.Draft([*right, 7, 7]) for right in rights]


def assert_drafts_like(authors, drafter, target):
    """`authors(text, hidden_states)` gives the block's hidden states, and a greedy chain.

    The batch is ragged, and its last request joins when another has ended.
    """
    answers = [greedy(target, prompt, 11) for prompt in BATCH]
    results = specops.Decoder(target, steered := Steered(drafter, answers), max_batch=2).generate(BATCH, 11)
    assert tokens_of(results) == answers
    assert {1, 2, 3, 4} <= {len(step.path) for result in results for step in result.history}
    assert any(len(draft.tokens) == drafter.depth for *_, draft in steered.seen)
    for text, hidden, draft in steered.seen:
        with torch.no_grad():
            expected, chain = authors(text, target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states)
        torch.testing.assert_close(hidden, expected, atol=2e-4, rtol=2e-4)
        assert list(draft.tokens) == chain[: len(draft.tokens)]

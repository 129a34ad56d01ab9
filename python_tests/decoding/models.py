"""Tiny random models, and what transformers makes of them."""

import copy

import pytest
import torch

transformers = pytest.importorskip("transformers")

VOCABULARY = 61
SIZES = dict(vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, initializer_range=0.3)
GROUPED = dict(intermediate_size=48, num_key_value_heads=2, head_dim=16)
OPTIONS = {
    "llama": GROUPED,
    "mistral": dict(**GROUPED, sliding_window=7),
    "qwen2": dict(**GROUPED, use_sliding_window=True, sliding_window=9, max_window_layers=1),
    "qwen3": GROUPED,
    "gemma": GROUPED,
    "gemma2": dict(**GROUPED, sliding_window=5, attn_logit_softcapping=2.0, query_pre_attn_scalar=9),
    "gpt2": dict(scale_attn_by_inverse_layer_idx=True, n_positions=200),
}


def tiny(model_type="llama", seed=0, **options):
    torch.manual_seed(seed)
    plain = dict(bos_token_id=None, eos_token_id=None, pad_token_id=None, tie_word_embeddings=False)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | plain | OPTIONS.get(model_type, {}) | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:  # biases and norms start at values that hide faults
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def prompts(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


def greedy(model, prompt, count, **options):
    """transformers' own tokens, from the same weights in float32."""
    ids = torch.tensor([prompt], device=model.device)
    model = copy.deepcopy(model).float()
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options)
    return output[0, len(prompt) :].tolist()

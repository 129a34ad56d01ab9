"""Tiny random models, what transformers makes of them, and drafters for tests."""

import copy
import random

import pytest
import torch

import specops
from specops.drafters.base import Wrapper

transformers = pytest.importorskip("transformers")

VOCABULARY = 61
SIZES = dict(vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, initializer_range=0.3)
GROUPED = dict(intermediate_size=48, num_key_value_heads=2, head_dim=16)
OPTIONS = {
    "llama": GROUPED,
    "mistral": dict(**GROUPED, sliding_window=7),
    "qwen2": dict(**GROUPED, use_sliding_window=True, sliding_window=9, max_window_layers=1),
    "qwen3": GROUPED,
    "smollm3": dict(**GROUPED, no_rope_layer_interval=2),
    "gemma": GROUPED,
    "gemma2": dict(**GROUPED, sliding_window=5, attn_logit_softcapping=2.0, query_pre_attn_scalar=9),
    "gpt2": dict(scale_attn_by_inverse_layer_idx=True, n_positions=200),
    "mamba": dict(state_size=5, time_step_rank=3, use_bias=True),
    "mamba2": dict(state_size=12, num_heads=4, head_dim=16, n_groups=2, chunk_size=16),
    "bamba": dict(
        intermediate_size=48, num_key_value_heads=2, num_hidden_layers=3, attn_layer_indices=[1], mamba_n_heads=4,
        mamba_d_head=16, mamba_n_groups=2, mamba_d_state=12, mamba_d_conv=3, mamba_chunk_size=16,
    ),
    "qwen3_next": dict(
        **GROUPED, num_hidden_layers=3, layer_types=["linear_attention", "full_attention", "linear_attention"],
        linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=12, linear_value_head_dim=8,
        num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8, shared_expert_intermediate_size=8,
    ),
}  # fmt: skip
RECURRENT = list(OPTIONS)[-4:]


def tiny(model_type="llama", seed=0, **options):
    torch.manual_seed(seed)
    plain = dict(bos_token_id=None, eos_token_id=None, pad_token_id=None, tie_word_embeddings=False)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | plain | OPTIONS.get(model_type, {}) | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # a long memory, so that a wrong state shows many tokens later
            parameter.data.uniform_(-4, 0)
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


def tokens_of(results):
    return [result.tokens for result in results]


def tokenizer_of(tokens, merges=None):
    """BPE with these tokens. By default each longer one is made of its two letters; "▁" is a space, as in Llama 2."""
    import tokenizers

    merges = [tuple(token) for token in tokens if len(token) == 2] if merges is None else merges
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    inner.decoder = tokenizers.decoders.Fuse()
    if "▁" in tokens:
        inner.pre_tokenizer, inner.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


def byte_tokenizer(**special_tokens):
    """A token for each byte."""
    import tokenizers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    template = "<{{ messages[0].content }}>"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **special_tokens)


def paths_of(draft):
    paths = []
    for token, parent in zip(draft.tokens, draft.parents, strict=True):
        paths.append((*(paths[parent] if parent >= 0 else ()), token))
    return paths


class Oracle(specops.Drafter):
    """Hides the next three right tokens among wrong ones, so that every step must compact the cache."""

    def __init__(self, answers):
        self.answers, self.rng = answers, random.Random(0)

    def propose(self, requests):
        return [self.tree(self.answers[r.index][len(r.tokens) - r.prompt_length :][:3]) for r in requests]

    def tree(self, right):
        tokens, parents, parent = [], [], -1
        for token in right:
            for _ in range(self.rng.randint(1, 2)):
                tokens += [(token + self.rng.randrange(1, VOCABULARY)) % VOCABULARY, token]
                parents += [parent, len(tokens) - 2]
            tokens.append(token)
            parents.append(parent)
            parent = len(tokens) - 1
        return specops.Draft(tokens, parents)


class Recorder(Wrapper):
    """Keeps each text that another drafter was given, with its draft."""

    def __init__(self, drafter):
        super().__init__(drafter)
        self.drafts = []

    def propose(self, requests):
        drafts = super().propose(requests)
        self.drafts += [(request.tokens.copy(), draft) for request, draft in zip(requests, drafts, strict=True)]
        return drafts

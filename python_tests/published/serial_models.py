"""Random checkpoints of the drafters that go level by level, each with a dense reference.

A reference takes the target's dense output on a text without its last token, the text, and the features that the
reference itself gave at the ancestors of a node that ends the text. It gives what the head reads, the logits over the
target's tokens, and the node's feature.
"""

import copy
import functools
import json

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import silu

import specops
from bench.tiny_models import tiny_model
from python_tests.decoding.models import VOCABULARY, Oracle, paths_of, tiny, tokens_of, transformers
from specops.drafters.base import Wrapper

PROMPTS = [[17], [*range(20, 41)], [33, 18, 52, 19, 44, 30, 25]]
SHAPE = dict(tree="best", nodes=7, depth=3, width=2)


def save(folder, config, tensors, file="model.safetensors"):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({key: each.detach().clone() for key, each in tensors.items()}, folder / file, {"format": "pt"})
    return folder


def befores(states, text, features):
    """A row for each token but the first: the target's states, and then the drafter's features."""
    return torch.cat([states[: len(text) - 1 - len(features)], *features])


@functools.cache
def llama():
    return tiny(num_hidden_layers=8).requires_grad_(False)


def eagle3(folder, layers=(2, 4, 5), **settings):
    """In its authors' format. Their model is a Llama layer with wider attention, which transformers' stands for."""
    model = tiny(seed=1, num_hidden_layers=1, rope_theta=500.0, initializer_range=0.15).model.requires_grad_(False)
    layer, size = model.layers[0], model.config.hidden_size
    for name in ("q_proj", "k_proj", "v_proj"):
        setattr(layer.self_attn, name, torch.nn.Linear(2 * size, getattr(layer.self_attn, name).out_features, False))
    layer.hidden_norm = copy.deepcopy(model.norm)
    layer.hidden_norm.weight.uniform_(0.5, 1.5)
    tokens = torch.randperm(VOCABULARY)[:40].sort().values
    fc, head = torch.randn(size, 3 * size) / 100, torch.randn(40, size) / 2
    tensors = layer.state_dict(prefix="midlayer.") | {"norm.weight": model.norm.weight, "fc.weight": fc}
    tensors |= {"lm_head.weight": head, "d2t": tokens - torch.arange(40)}
    tensors["t2d"] = torch.isin(torch.arange(VOCABULARY), tokens)
    config = model.config.to_diff_dict() | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": 40} | settings

    def reference(output, text, features):
        x = befores(torch.cat([output.hidden_states[each][0] for each in layers], 1) @ fc.T, text, features)[None]
        embeddings, count = llama().model.embed_tokens(torch.tensor([text[1:]])), len(text) - 1
        joined = torch.cat([layer.input_layernorm(embeddings), layer.hidden_norm(x)], 2)
        rotation, mask = model.rotary_emb(x, torch.arange(count)[None]), torch.full([count] * 2, -torch.inf).triu(1)
        x = x + layer.self_attn(joined, rotation, mask)[0]
        x = (x + layer.mlp(layer.post_attention_layernorm(x)))[0, -1]
        return model.norm(x), torch.full([VOCABULARY], -torch.inf).scatter(0, tokens, head @ model.norm(x)), x

    return llama(), save(folder, config, tensors), reference


def mtp(folder, model_type):
    """The head's layer and last norm are those of another model of the type, under the names that its makers use."""
    is_qwen, few = model_type.startswith("qwen"), dict(num_hidden_layers=2)
    few |= dict(layer_types=["linear_attention", "full_attention"]) if is_qwen else {}
    one = dict(layer_types=["full_attention"]) if is_qwen else dict(first_k_dense_replace=0)
    if model_type == "qwen3_next":
        few["mlp_only_layers"] = one["mlp_only_layers"] = []
    if model_type == "glm4_moe_lite":
        few, one = few | dict(mlp_layer_types=["dense", "sparse"]), dict(mlp_layer_types=["sparse"])
    donor = tiny_model(model_type, 1, num_hidden_layers=1, **one).requires_grad_(False)
    donor.save_pretrained(folder / "donor")
    tiny_model(model_type, **few).save_pretrained(folder)
    norms, fc = [copy.deepcopy(donor.model.norm) for _ in range(2)], torch.randn(64, 128) / 11
    for norm in norms:
        norm.weight += 0.3 * torch.randn(64)
    prefix, names = "model.layers.2.", ["enorm", "hnorm", "eh_proj", "shared_head.norm"]
    if is_qwen:
        prefix, names = "mtp.", ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"]
    weights = [norms[0].weight, norms[1].weight, fc, donor.model.norm.weight]
    tensors = {f"{prefix}{name}.weight": each for name, each in zip(names, weights, strict=True)}
    for key, each in load_file(folder / "donor/model.safetensors").items():
        if "layers.0." in key:
            tensors[prefix + "layers.0." * is_qwen + key.partition("layers.0.")[2]] = each
    tensors |= {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    save(folder, json.loads((folder / "config.json").read_text()), tensors)
    target = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)

    def reference(output, text, features):
        inputs = target.model.embed_tokens(torch.tensor(text[1:])), befores(output.hidden_states[-1][0], text, features)
        x = torch.cat([norm(each) for norm, each in zip(norms, inputs, strict=True)], 1) @ fc.T
        hidden = donor.model(inputs_embeds=x[None], use_cache=False).last_hidden_state[0, -1]
        return hidden, target.lm_head(hidden), hidden

    return target, "mtp", reference


def gemma4(folder, model_type="gemma4", clustered=True, **target_options):
    """Saved by transformers, whose assistant is the reference."""
    target = tiny_model(f"{model_type}_text", **target_options).requires_grad_(False)
    text_config = dict(hidden_size=48, num_hidden_layers=2, num_kv_shared_layers=2)
    text_config["layer_types"] = ["sliding_attention", "full_attention"]
    clusters = dict(use_ordered_embeddings=clustered, num_centroids=19, centroid_intermediate_top_k=3)
    assistant = tiny_model(f"{model_type}_assistant", 1, text_config=text_config, tie_word_embeddings=True, **clusters)
    assistant.lm_head.weight.data.normal_(0, 0.3)
    if clustered:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(304))
    assistant.save_pretrained(folder)
    normed = []
    assistant.model.norm.register_forward_hook(lambda module, inputs, output: normed.append(output))

    def reference(output, text, features):
        read = len(text) - 1 - len(features)
        before = befores(output.hidden_states[-1][0], text, features)[-1]
        inputs = torch.cat([target.get_input_embeddings()(torch.tensor(text[-1])), before])[None, None]
        shared = {kind: [each[:, :, :read] for each in pair] for kind, pair in output.shared_kv_states.items()}
        drafted = assistant(inputs_embeds=inputs, position_ids=torch.tensor([[read]]), shared_kv_states=shared)
        return normed.pop()[0, 0], drafted.logits[0, 0], drafted.last_hidden_state[0, 0]

    return target, folder, reference


def medusa(folder, prefix="", file="model.safetensors", own_heads=True):
    """Three heads of two blocks. The reference gives each one's log-probabilities from the last hidden state."""
    blocks = [[torch.nn.Linear(32, 32).requires_grad_(False) for _ in range(2)] for _ in range(3)]
    heads = [torch.randn(VOCABULARY, 32) / 3 if own_heads else llama().lm_head.weight for _ in blocks]
    tensors = {f"{prefix}{index}.2.weight": head for index, head in enumerate(heads) if own_heads}
    for index, own in enumerate(blocks):
        for layer, block in enumerate(own):
            tensors |= block.state_dict(prefix=f"{prefix}{index}.{layer}.linear.")

    def reference(hidden):
        for own, head in zip(blocks, heads, strict=True):
            yield (head @ functools.reduce(lambda x, block: x + silu(block(x)), own, hidden)).log_softmax(0)

    config = {"medusa_num_heads": 2, "medusa_num_layers": 2, "base_model_name_or_path": "some/model"}
    return llama(), save(folder, config, tensors | (llama().state_dict() if prefix else {}), file), reference


class Watched(Wrapper):
    """Keeps each draft, and the rows that the head read. In its place, it proposes from 0 to 3 right tokens."""

    def __init__(self, drafter, answers):
        super().__init__(drafter)
        self.oracle, self.seen = Oracle(answers), []
        if hasattr(drafter, "head"):
            top = drafter.head._top
            drafter.head._top = lambda hidden, *args, **more: self.rows.append(hidden) or top(hidden, *args, **more)

    def propose(self, requests):
        self.rows, trees = [], []
        for request, draft in zip(requests, super().propose(requests), strict=True):
            if draft.tokens:
                self.seen.append((request.index, request.tokens.copy(), draft, self.rows))
            right = self.oracle.answers[request.index][len(request.tokens) - request.prompt_length :]
            trees.append(self.oracle.tree(right[: (request.index + request.result.steps) % 4]))
        return trees


def drafts_of(drafter, target):
    """From a ragged batch that is joined late: the target's output, the text, its room, the draft, the head's rows."""
    answers = tokens_of(specops.Decoder(target, None).generate(PROMPTS, 8))
    watched = Watched(drafter, answers)
    results = specops.Decoder(target, watched, max_batch=2).generate(PROMPTS, 8)
    assert tokens_of(results) == answers and len(watched.seen) >= 8
    assert {len(step.path) for result in results for step in result.history} == {1, 2, 3, 4}
    flags = dict(output_hidden_states=True, return_shared_kv_states=True, use_cache=False)
    outputs = [target(torch.tensor([[*each, *answer]]), **flags) for each, answer in zip(PROMPTS, answers, strict=True)]
    return [(outputs[at], text, len(PROMPTS[at]) + 8 - len(text), *rest) for at, text, *rest in watched.seen]


def best_paths(scores, room, nodes):
    return set(sorted((path for path in scores if 0 < len(path) < room), key=scores.get, reverse=True)[: nodes - 1])


@torch.no_grad()
def assert_drafts_as(reference, target, drafter):
    """Every tree is the one that EAGLE-2's search finds with the reference, from the same hidden states."""
    for output, text, room, draft, levels in drafts_of(drafter, target):
        scores, level = {(): 0.0}, [((), [])]
        for rows in levels:
            children = []
            for path, features in level:
                hidden, logits, feature = reference(output, [*text, *path], features)
                torch.testing.assert_close(rows[(rows - hidden).norm(dim=1).argmin()], hidden, atol=3e-4, rtol=0)
                best, tokens = logits.topk(8)
                for token, score in zip(tokens.tolist(), best.log_softmax(0).tolist(), strict=True):
                    scores[(*path, token)] = scores[path] + score
                    children.append(((*path, token), [*features, feature[None]]))
            level = sorted(children, key=lambda child: -scores[child[0]])[: SHAPE["width"]]
        assert len(levels) >= min(drafter.depth, room - 1)
        assert set(paths_of(draft)) == best_paths(scores, room, SHAPE["nodes"])

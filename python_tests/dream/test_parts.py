"""DREAM's three parts, against transformers' own attention maps and against the network as it is trained."""

import math

import pytest
import torch

import specops
from python_tests.decoding.models import Recorder as DraftRecorder
from python_tests.decoding.models import paths_of, prompts, tiny, tokens_of
from python_tests.decoding.vision_models import IMAGE_TOKEN, greedy_with, ragged_batch, split, tiny_vision
from specops.dream import DreamDrafter, _answers, _fitting, _storage
from specops.dream._network import Config, Network, normalised


def traced(model, inputs, tokens):
    """transformers' forward pass on those tokens and the inputs' images."""
    images = {name: value for name, value in inputs.items() if name.startswith("pixel")}
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens]), **images, output_hidden_states=True, output_attentions=True)


def image_scores(output, prompt):
    return output.attentions[-1][0, :, : len(prompt), : len(prompt)].sum((0, 1))[torch.tensor(prompt) == IMAGE_TOKEN]


def test_answers_hold_the_layer_of_least_entropy_and_the_attention_to_each_image_token():
    model, batch = tiny_vision(num_hidden_layers=10), ragged_batch()
    recorder, (texts, images) = _answers.Recorder(model), split(batch)
    decoder = specops.Decoder(model, recorder)
    decoder.generate(texts[::-1], 3, images=images[::-1])  # leaves nothing behind
    results, picked = decoder.generate(texts, 12, images=images), set()
    for inputs, prompt, result, answer in zip(batch, texts, results, recorder.answers(), strict=True):
        assert answer.tokens.tolist() == prompt + result.tokens[:-1]
        output, own = traced(model, inputs, answer.tokens.tolist()), slice(len(prompt), None)
        states = torch.cat(output.hidden_states)
        entropies = torch.special.entr(torch.cat(output.attentions)).sum(-1).mean(1)
        layers = 1 + entropies[1:4, own].argmin(0)
        picked |= set(layers.tolist())
        close = {"atol": 0.02, "rtol": 0.01}
        torch.testing.assert_close(answer.inner.float(), normalised(states[:, own][layers, range(11)]), **close)
        torch.testing.assert_close(answer.features.float(), states[-1], **close)
        torch.testing.assert_close(answer.image_features.float(), states[0, answer.image_places], **close)
        torch.testing.assert_close(answer.image_scores, image_scores(output, prompt), atol=2e-3, rtol=2e-3)
        assert answer.likely[:, 0].tolist() == result.tokens[1:]
    assert picked == {1, 2, 3}


def random_drafter(model, folder, **options):
    """With weights that 16 bits hold exactly, as it drafts with those."""
    network = Network.seeded(Config.fitting(model, **options), 1)
    for parameter in network.parameters():
        parameter.data = (parameter + 0.1 * torch.randn_like(parameter)).bfloat16().float()
    network.mean.normal_(), network.spread.uniform_(0.5, 2)
    _storage.save_drafter(folder, network, torch.arange(network.config.vocab_size))
    return network


def next_logits(model, network, inputs, features, path):
    """The network as it is trained, fed its own features along a path of guesses."""
    for token in (*path, None):
        padded = torch.cat([features, features[:1]])  # the last is not read
        predicted, _ = _fitting.predict(network, [_fitting.Example(inputs, padded, torch.tensor([len(inputs) - 1]))])
        if token is None:
            return model.lm_head(predicted[0])
        inputs = torch.cat([inputs, model.get_input_embeddings().weight[token][None]])
        features = torch.cat([features, predicted])


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        ({}, {"nodes": 12, "depth": 3, "width": 3}),
        ({"window": 9, "image_fraction": 0.2}, {"nodes": 12, "depth": 4, "width": 2, "best_first": True}),
        ({"cross_attention": False, "image_fraction": 1}, {"tree": [-1, 0, 0, 1, 2, 2, 5]}),
        ({"image_fraction": 0}, {"tree": [-1] + [0] * 40 + list(range(1, 41)) + [80]}),
    ],
)
@torch.no_grad()
def test_it_drafts_what_the_trained_network_predicts_from_the_most_attended_image_tokens(config, shape, tmp_path):
    model, batch = tiny_vision(), ragged_batch()[::2]
    network, (texts, images) = random_drafter(model, tmp_path, **config), split(batch)
    drafter = DreamDrafter(model, tmp_path, **shape)
    watched = DraftRecorder(drafter)
    results = specops.Decoder(model, watched).generate(texts, 7, images=images)
    assert tokens_of(results) == [greedy_with(model, inputs, 7) for inputs in batch]

    deep = 0
    for text, draft in watched.drafts[:6]:
        inputs, prompt = next(pair for pair in zip(batch, texts, strict=True) if text[: len(pair[1])] == pair[1])
        output = traced(model, inputs, text)
        places, scores = (torch.tensor(prompt) == IMAGE_TOKEN).nonzero()[:, 0], image_scores(output, prompt)
        best = places[scores.topk(math.ceil(network.config.image_fraction * len(places))).indices]
        kept = [at for at in range(len(text)) if at not in places or at in best]
        seen = output.hidden_states[0][0, kept], output.hidden_states[-1][0, kept[:-1]]
        paths = paths_of(draft)
        for above in sorted({path[:-1] for path in paths}, key=len)[-5:]:
            children = [path[-1] for path in paths if path[:-1] == above]
            assert children == next_logits(model, network, *seen, above).topk(len(children)).indices.tolist()
            deep += len(above) > 1
    assert deep


@pytest.mark.parametrize(("changed", "learns"), [("inner", 1.0), ("inner", 0.0), ("features", 0.0)])
def test_a_step_learns_from_features_and_if_asked_from_inner_layers(changed, learns):
    model, weights = tiny(), []
    example = _fitting.Example(torch.randn(9, 32), torch.randn(9, 32), torch.arange(4, 9), torch.randn(5, 32))
    for each in (example, example._replace(**{changed: -getattr(example, changed)})):
        network = Network.seeded(Config.fitting(model), 0)
        _fitting.Fitter(network, model.lm_head, "forward_kl", learns).step([each], None, 0.01)
        weights.append(network.first.qkv.weight)
    assert torch.equal(*weights) == (changed == "inner" and not learns)


@pytest.mark.parametrize("loss", _fitting.LOSSES)
def test_a_step_on_logits_is_the_step_on_the_features_that_gave_them(loss):
    model, features, rows, vocab = tiny(), torch.randn(9, 32), torch.tensor([2, 5, 8]), torch.arange(3, 50, 2)
    example, found = _fitting.Example(torch.randn(9, 32), features, rows), []
    for each in (example, example._replace(logits=model.lm_head(features[rows]).detach())):
        network = Network.seeded(Config.fitting(model), 0)
        value = _fitting.Fitter(network, model.lm_head, loss).step([each], vocab, 0.01)
        found.append((value, network.out.weight.grad))
    torch.testing.assert_close(*found)
    assert model.lm_head.weight.grad is None


def test_a_step_that_is_not_finite_changes_no_weight():
    model = tiny()
    network = Network.seeded(Config.fitting(model), 0)
    example = _fitting.Example(torch.randn(3, 32), torch.full((3, 32), torch.nan), torch.arange(3))
    with pytest.raises(FloatingPointError, match="gradient is not finite"):
        _fitting.Fitter(network, model.lm_head, "tv").step([example], None, 0.01)
    torch.testing.assert_close(network.state_dict(), Network.seeded(network.config, 0).state_dict())


def test_an_answer_of_one_token_is_left_out():
    model, texts = tiny(), prompts(5, 6)
    recorder = _answers.Recorder(model)
    decoder = specops.Decoder(model, recorder)
    first = decoder.generate(texts, 1)[0].tokens
    decoder.generate(texts, 3, stop_tokens=first)
    assert [answer.tokens[:6].tolist() for answer in recorder.answers()] == texts[1:]

"""What trained heads are given, and the losses that train them."""

import pytest
import torch

import specops
from examples import training_losses as losses
from examples.image_compressor import CompressingDrafter
from examples.parallel_heads import HeadsDrafter, MaskTokens
from examples.serial_head import SerialDrafter
from python_tests.decoding.models import greedy, prompts, tiny, tokens_of
from python_tests.decoding.vision_models import IMAGE_TOKEN, ragged_batch, split, tiny_vision
from python_tests.examples.test_drafters import SAMPLING, drafts_of, random_head

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad(request):
    with torch.set_grad_enabled("gradient" in request.node.name):
        yield


def states_of(model, text):
    return model.model(torch.tensor([text])).last_hidden_state[0]


def perfect_head(model, first_token):
    """It checks the states that it is given, and gives the target's own."""

    def head(inputs, before, positions, mask):
        states = states_of(
            model, [first_token, *torch.cdist(inputs, model.model.embed_tokens.weight).argmin(1).tolist()]
        )
        torch.testing.assert_close(before, states[:-1], atol=1e-3, rtol=0)
        return states[1:]

    return head


@pytest.mark.parametrize("options", [{}, dict(temperature=1, seed=1)])
def test_a_serial_head_reads_each_token_with_the_state_before_it(options):
    model, (prompt,) = tiny(), prompts(20)
    drafter = SerialDrafter(model, perfect_head(model, prompt[0]))
    assert specops.Decoder(model, drafter).generate([prompt], 13, **options)[0].steps == 3


@pytest.mark.parametrize("serial", [0, 2])
def test_parallel_heads_go_on_from_the_last_serial_token(serial):
    model, (prompt,) = tiny(), prompts(5)
    text = prompt + greedy(model, prompt, 24)
    states = states_of(model, text)

    def heads(row):
        at = int(torch.cdist(row[None, 32:], states).argmin()) + 1
        torch.testing.assert_close(row[:32], model.model.embed_tokens.weight[text[at]])
        return 100 * states[at : at + 2]

    drafter = HeadsDrafter(model, heads, head=perfect_head(model, prompt[0]), serial=serial)
    assert specops.Decoder(model, drafter).generate([prompt], 16)[0].steps == 15 // (3 + serial)


def test_mask_tokens_are_read_as_embeddings_after_the_last_token():
    model, masks = tiny(), torch.randn(2, 32)
    for text, draft in drafts_of(model, MaskTokens(model, masks, nodes=64), prompts(5, 8), 5):
        embeddings = torch.cat([model.model.embed_tokens.weight[text], masks])
        assert model(inputs_embeds=embeddings[None]).logits[0, -3:].argmax(1).tolist() in draft.paths()


def test_a_compressor_shortens_what_the_head_reads_and_keeps_the_text():
    model, (batch, images), seen = tiny_vision(), split(ragged_batch()), []
    head = random_head(model.model.text_model)
    drafter = CompressingDrafter(
        model, lambda *given: seen.append(given[0]) or head(*given), to_global=lambda rows: rows[:, 0].mean(0), length=1
    )
    results = specops.Decoder(model, drafter).generate(batch, 5, images=images)
    assert tokens_of(results) == tokens_of(specops.Decoder(model, None).generate(batch, 5, images=images))
    assert [len(rows) for rows in seen[:4]] == [len(each) - each.count(IMAGE_TOKEN) * 3 // 4 for each in batch]
    ours, plain = (specops.Decoder(model, way).generate(batch, 5, images=images, **SAMPLING) for way in (drafter, None))
    assert tokens_of(ours) == tokens_of(plain)
    features = specops.Decoder(model).embed_images(images[3])
    last = model.get_input_embeddings().weight[results[3].tokens[0]]
    torch.testing.assert_close(seen[3][[0, -1]], torch.stack([features.mean(0), last + features.mean(0)]))


def test_hass_trains_on_what_the_head_reads_when_it_drafts():
    head, (inputs, states) = random_head(tiny()), torch.randn(2, 9, 32)
    predicted = losses.unrolled(head, losses.Text(inputs, states, torch.arange(9)), 3)
    before = torch.cat([torch.zeros(1, 32), states[:5]])  # the root is row 5
    for step in range(3):
        count = len(before)
        state = head(inputs[:count], before, torch.arange(count), torch.ones(count, count).tril())[-1:]
        torch.testing.assert_close(predicted[step][count - 1], state[0])
        before = torch.cat([before, state])


def test_tvd_plus_plus_has_the_gradient_of_total_variation_over_the_rewards_deviation():
    predicted, states, lm_head = torch.randn(5, 8, requires_grad=True), torch.randn(5, 8), torch.randn(20, 8) / 3
    (found,) = torch.autograd.grad(losses.tvd_plus_plus(predicted, states, lm_head), predicted)
    (tv,) = torch.autograd.grad(specops.distill_loss(predicted, lm_head, states, lm_head, kind="tv").mean(), predicted)
    p, q = ((each @ lm_head.T).softmax(1) for each in (states, predicted.detach()))
    rewards = (p > q).gather(1, torch.multinomial(q, 100_000, True)).float()
    torch.testing.assert_close(found, tv / rewards.std(), rtol=0.01, atol=1e-6)


def test_each_loss_is_least_where_its_paper_wants():
    states, other, lm_head = torch.randn(3, 16, 16)
    assert (
        losses.distillation([states, states], states, lm_head)
        < 1e-5
        < losses.distillation([states, other], states, lm_head)
    )
    assert losses.coral([states, states]) < 0.01 and losses.coral([states, states.roll(1, 0)]) > 5
    best = (states @ lm_head.T).argmax(1)
    assert losses.pretraining(9 * states, best, lm_head) < 0.1 * losses.pretraining(9 * other, best, lm_head)

import pytest
import torch

import specops
from bench.architectures import OffTheFirstBranch
from bench.tiny_models import tiny_multimodal
from python_tests.decoding.models import Oracle, byte_tokenizer, tiny, tokens_of
from python_tests.decoding.vision_models import (
    IMAGE_TOKEN,
    PROCESSOR,
    asked,
    greedy_with,
    picture,
    ragged_batch,
    split,
    tiny_vision,
)
from python_tests.ops.test_torch import DEVICES
from specops.dream import DreamDrafter
from specops.runtime.loading import encode
from specops.runtime.vision import place_images


@pytest.mark.parametrize(
    ("model_type", "text", "dtype"),
    [("idefics3", "llama", torch.bfloat16), ("smolvlm", "llama", torch.float32), ("idefics3", "gemma", torch.float32)],
)
def test_a_batch_of_several_images_and_sizes_gives_transformers_tokens(model_type, text, dtype):
    model, batch = tiny_vision(model_type, text).to(dtype), ragged_batch()
    expected, (prompts, images) = [greedy_with(model, inputs, 16) for inputs in batch], split(batch)
    assert len({prompt.count(IMAGE_TOKEN) for prompt in prompts}) == len(batch)
    for drafter in (None, "auto", "recycle", Oracle(expected), specops.drafters.attended_keys(model, 8)):
        assert tokens_of(specops.Decoder(model, drafter).generate(prompts, 16, images=images)) == expected
    assert greedy_with(model, batch[1], 16) == expected[1]  # the model is as it was


@pytest.mark.parametrize(("text", "tower"), [("llama", "clip_vision_model"), ("mistral", "pixtral")])
def test_llava_and_pixtral_give_transformers_tokens(text, tower):
    model, is_pixtral = tiny_vision("llava", text, tower), tower == "pixtral"
    counts = (16, 6) if is_pixtral else (17, 17)
    ids = torch.tensor([[1, *[IMAGE_TOKEN] * counts[0], 2, *[IMAGE_TOKEN] * counts[1], 3]])
    inputs = {"input_ids": ids, "pixel_values": torch.randn(2, 3, 16, 16)}
    inputs |= {"image_sizes": torch.tensor([[16, 16], [8, 12]])} if is_pixtral else {}
    (result,) = specops.Decoder(model).generate(ids, 16, images=[inputs])
    assert result.tokens == greedy_with(model, inputs, 16)
    assert (
        model.generate(**inputs, max_new_tokens=16, custom_generate=specops.generate)[0, -16:].tolist() == result.tokens
    )


@pytest.mark.parametrize("model_type", ["idefics3", "smolvlm"])
def test_transformers_generate_hands_over_a_padded_batch_with_its_images(model_type):
    model, texts = tiny_vision(model_type), ["<image>What is it?", "None", "One <image> and <image> more"]
    images = [[picture(40, 30)], [], [picture(9, 50, 1), picture(64, 20, 2)]]
    inputs = PROCESSOR(text=texts, images=images, padding=True, padding_side="left", return_tensors="pt")
    options = dict(max_new_tokens=12, pad_token_id=PROCESSOR.tokenizer.pad_token_id)
    expected = model.generate(**inputs, **options)
    assert torch.equal(model.generate(**inputs, **options, custom_generate=specops.generate), expected)
    twice = dict(do_sample=True, top_k=1, num_return_sequences=2, custom_generate=specops.generate)
    output = model.generate(**inputs, **options, **twice, return_dict_in_generate=True)
    assert torch.equal(output.sequences, expected.repeat_interleave(2, 0))
    assert all(each.cached_tokens == each.sample * each.prompt_tokens for each in output.generations)
    inputs["input_ids"][1, -1] = IMAGE_TOKEN
    with pytest.raises(ValueError, match=r"cannot honour images of \d+ tokens: input_ids have \d+ image tokens"):
        model.generate(**inputs, **options, custom_generate=specops.generate)


def test_a_template_that_reads_only_parts_is_given_the_prompt_as_one():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "[{% for p in messages[0].content if p.type == 'text' %}{{ p.text }}{% endfor %}]"
    assert tokenizer.decode(encode(tokenizer, "Why?")) == "[Why?]"


def test_features_stand_for_their_images_which_change_the_text():
    decoder = specops.Decoder(tiny_vision())
    prompts, images = split([asked("<image>Hi", picture(20, 20, seed)) for seed in range(2)])
    texts = tokens_of(decoder.generate(prompts, 12, images=images))
    assert prompts[0] == prompts[1] and texts[0] != texts[1]
    features = [decoder.embed_images(inputs) for inputs in reversed(images)]
    assert tokens_of(decoder.generate(prompts, 12, images=features)) == texts[::-1]


@pytest.mark.parametrize("device", DEVICES)
def test_gemma_3_attends_both_ways_inside_an_image(device):
    """The window is narrower than an image, and the chunks of the prefill would end inside them."""
    model, batch = tiny_multimodal("gemma3", mm_tokens_per_image=16).to(device), []
    image = [model.config.image_token_id] * 16
    for ids, count in (([20, 21, 22, *image, 30, *image, 31, 32], 2), ([40, 41], 0), ([*image, 50], 1)):
        inputs = {"input_ids": torch.tensor([ids]), "token_type_ids": torch.tensor([ids]) == image[0]}
        batch.append(inputs | {"pixel_values": 3 * torch.randn(count, 3, 32, 32)} if count else inputs)
    expected, (prompts, images) = [greedy_with(model, inputs, 12) for inputs in batch], split(batch)
    causal = {name: value for name, value in batch[0].items() if name != "token_type_ids"}
    assert greedy_with(model, causal, 12) != expected[0]
    for drafter in (OffTheFirstBranch(expected), DreamDrafter(model)):
        assert tokens_of(specops.Decoder(model, drafter).generate(prompts, 12, images=images)) == expected
    inputs = {name: value.to(device) for name, value in batch[0].items()}
    assert (
        model.generate(**inputs, max_new_tokens=12, custom_generate=specops.generate)[0, -12:].tolist() == expected[0]
    )
    del inputs["token_type_ids"]
    with pytest.raises(ValueError, match="images without token_type_ids"):
        model.generate(**inputs, max_new_tokens=12, custom_generate=specops.generate)


def test_a_seed_gives_one_text_with_a_draft_model_that_sees_no_image():
    model, (prompts, images) = tiny_vision(), split(ragged_batch())
    drafters = None, tiny(vocab_size=model.config.text_config.vocab_size), model
    texts = [
        specops.Decoder(model, each).generate(prompts, 12, temperature=1, seed=0, images=images) for each in drafters
    ]
    assert tokens_of(texts[0]) == tokens_of(texts[1]) == tokens_of(texts[2])


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (lambda inputs: None, r"prompts\[0\] has 4 image tokens, but no image was given"),
        (lambda inputs: inputs, "images must be a list with an entry for each of the 1 prompts, got BatchFeature"),
        (lambda inputs: [inputs] * 2, "each of the 1 prompts, got 2"),
        (lambda inputs: [picture(9, 9)], r"images\[0\] must be what the model's processor gives"),
        (lambda inputs: [inputs["pixel_values"]], r"float features \[tokens, 32\]"),
        (lambda inputs: [asked("<image>", picture(30, 30))], r"has 4 image tokens, but images\[0\] fills 40"),
    ],
)
def test_images_that_do_not_fit_the_prompt_are_refused(images, message):
    inputs = asked("<image>Hi", picture(9, 9), do_image_splitting=False)
    with pytest.raises((TypeError, ValueError), match=message):
        specops.Decoder(tiny_vision()).stream(inputs["input_ids"], 4, images=images(inputs))


def test_a_model_that_cannot_take_images_says_so():
    decoder, inputs = specops.Decoder(tiny()), asked("<image>", picture(9, 9))
    for call in (lambda: decoder.generate([[1]], 4, images=[inputs]), lambda: decoder.embed_images(inputs)):
        with pytest.raises(ValueError, match="LlamaForCausalLM takes no images"):
            call()


def test_a_step_reads_the_images_of_a_prompt_that_no_prefill_has_read():
    model, inputs = tiny_vision(), asked("<image>What is it?", picture(20, 20), do_image_splitting=False)
    session, prompt = specops.Session(model), inputs["input_ids"][0].tolist()
    request = specops.Request(0, prompt.copy(), len(prompt), 6, images=place_images(session.runner, 0, prompt, inputs))
    sampler = specops.Sampler([request], session.architecture.vocabulary, session.device)
    while request.room:
        specops.speculative_step(session, [request], [specops.Draft([])], sampler)
    assert request.tokens[len(prompt) :] == greedy_with(model, inputs, 6)

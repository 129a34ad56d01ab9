"""A later turn reads only its new tokens, and gives the text that reading them all would."""

import copy
import gc
import weakref

import pytest
import torch

import specops
from python_tests.decoding.models import Oracle, greedy, prompts, tiny, tokenizer_of, tokens_of
from python_tests.decoding.test_requests import WORDS
from python_tests.decoding.vision_models import asked, greedy_with, picture, tiny_vision
from python_tests.decoding.watching import rows_read
from python_tests.runtime.test_users_model import ROTARY, adapted

FIRST, SECOND = prompts(19, 5)


def first_turn(decoder, **options):
    """The conversation, and the next prompt."""
    (result,) = decoder.generate([FIRST], 7, conversation=(chat := specops.Conversation()), **options)
    return chat, FIRST + result.tokens + SECOND


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gpt2", "mamba", "bamba"])
def test_a_second_turn_reads_only_its_new_tokens(model_type):
    model = tiny(model_type)
    chat, prompt = first_turn(specops.Decoder(model, Oracle([greedy(model, FIRST, 7)])))
    decoder = specops.Decoder(model, None)
    decoder.generate([SECOND], 3)  # another text in between
    with rows_read() as rows:
        results = decoder.generate([SECOND, prompt], 6, conversation=[None, chat], n=2)
    assert tokens_of(results[2:]) == [greedy(model, prompt, 6)] * 2
    assert (rows[0], results[2].cached_tokens) == (5 + 6, 25)  # the last token of an answer is not read with it
    assert chat.tokens == prompt + results[2].tokens[:-1]


@pytest.mark.parametrize(("model_type", "cached"), [("llama", 21), ("bamba", 0)])
def test_an_edited_history_is_read_from_where_it_differs(model_type, cached):
    chat, prompt = first_turn(decoder := specops.Decoder(model := tiny(model_type)))
    prompt[21] = (prompt[21] + 1) % 61
    (result,) = decoder.generate([prompt], 6, conversation=chat)
    assert (result.tokens, result.cached_tokens) == (greedy(model, prompt, 6), cached)


@pytest.mark.parametrize("change", ["weights", "rows", "adapter", "model", "rotary"])
def test_what_another_function_has_cached_is_not_used(change):
    model = adapted() if change == "adapter" else tiny(**ROTARY["dynamic"] if change == "rotary" else {})
    chat, prompt = first_turn(specops.Decoder(model, None))
    if change == "weights":
        model.model.layers[0].self_attn.v_proj.weight.data.neg_()
    elif change == "rows":
        (weight := model.model.layers[0].self_attn.v_proj.weight.data).copy_(weight.flip(0))
    elif change == "adapter":
        model.disable_adapter_layers()
    elif change == "model":
        model = tiny(seed=1)
    (result,) = specops.Decoder(model, None).generate([prompt], 6, conversation=chat)
    assert (result.tokens, result.cached_tokens) == (greedy(model, prompt, 6), 0)


def test_a_rounded_model_keeps_its_cache_until_a_code_changes():
    model = specops.quantize_model(tiny(), "int4")
    chat, prompt = first_turn(specops.Decoder(model, None))
    (same,) = specops.Decoder(model, None).generate([prompt], 6, conversation=chat)
    assert same.cached_tokens and same.tokens == specops.Decoder(model, None).generate([prompt], 6)[0].tokens
    model.model.layers[0].self_attn.v_proj.weight.data[-1, -1, -1] ^= 1
    assert not specops.Decoder(model, None).generate([prompt], 6, conversation=chat)[0].cached_tokens


def test_weights_may_change_between_two_turns_of_one_run():
    decoder, chat = specops.Decoder(model := tiny(), None, max_batch=1), specops.Conversation()

    def turns():
        yield from decoder.admit([FIRST], 2, conversation=chat)
        model.load_state_dict(tiny(seed=1).state_dict())
        yield from decoder.admit([FIRST + SECOND], 6, conversation=chat, first_index=1)

    *_, (last, _) = decoder.run(turns())
    assert (last.result.tokens, last.result.cached_tokens) == (greedy(model, FIRST + SECOND, 6), 0)


def test_a_copy_branches_a_chat_and_holds_no_model():
    chat, prompt = first_turn(decoder := specops.Decoder(model := tiny(), None))
    results = [decoder.generate([prompt], 3, conversation=each)[0] for each in (copy.copy(chat), copy.deepcopy(chat))]
    assert [each.cached_tokens for each in results] == [len(chat.tokens)] * 2 == [25] * 2
    weight = weakref.ref(model.lm_head.weight)
    del decoder, model
    gc.collect()
    assert weight() is None


def test_a_drafter_is_shown_the_hidden_states_of_earlier_turns_that_a_stop_string_has_cut():
    class Observer(Oracle):
        observed_layers = (0, -1)

        def observe_hidden(self, requests, states):
            shown.append(states[0])

    model, tokenizer, shown = tiny(), tokenizer_of(WORDS), []
    whole = greedy(model, FIRST, 7)
    decoder = specops.Decoder(model, Observer([whole]), tokenizer=tokenizer)
    chat, prompt = first_turn(decoder, stop_strings=tokenizer.decode(whole[:3]))
    (result,) = decoder.generate([prompt], 1, conversation=chat)
    expected = model(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    torch.testing.assert_close(shown[-1], torch.cat([expected[0], expected[-1]]).transpose(0, 1), atol=1e-3, rtol=1e-3)
    assert result.cached_tokens == len(FIRST) + 2


@pytest.mark.parametrize("is_same", [True, False])
def test_an_image_is_read_again_only_if_it_differs(is_same):
    decoder, chat = specops.Decoder(model := tiny_vision(), None), specops.Conversation()
    first = asked("<image>What?", picture(16, 16), do_image_splitting=False)
    decoder.generate(first["input_ids"], 2, images=[features := decoder.embed_images(first)], conversation=chat)
    features.zero_()  # the caller's buffer
    pictures = picture(16, 16, seed=int(not is_same)), picture(16, 16, 2)
    second = asked("<image>What? And <image>?", *pictures, do_image_splitting=False)
    (result,) = decoder.generate(second["input_ids"], 6, images=[second], conversation=chat)
    assert result.tokens == greedy_with(model, second, 6)
    assert result.cached_tokens == is_same * first["input_ids"].shape[1]

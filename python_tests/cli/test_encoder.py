"""From a prompt to its tokens: what users write stays text, and must fit the model."""

import json

import pytest

from python_tests.decoding.models import byte_tokenizer, transformers
from specops.cli import arguments
from specops.cli.encoder import Encoder
from specops.cli.prompts import Prompt, read_prompts
from specops.dream._fitting import LOSSES
from specops.runtime.architecture import context_length
from specops.runtime.loading import encode

tokenizers = pytest.importorskip("tokenizers")

TEMPLATE = (
    "<s>{{ tools | tojson if tools }}{% for each in messages %}[TURN]{{ each.role }} {{ each.content }}</s>{% endfor %}"
)
LETTERS = [*map(chr, range(33, 127)), "▁", "\n"]


def llama_like(template=TEMPLATE):
    """It adds a BOS, and a space at the very start. [TURN] is not flagged as special, and <b> is an ordinary word."""
    vocabulary = {token: number for number, token in enumerate([*LETTERS, "▁a", "<s>", "</s>"])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")]))
    inner.normalizer = tokenizers.normalizers.NFKC()
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.add_special_tokens(["<s>", tokenizers.AddedToken("</s>", rstrip=True)])
    inner.add_tokens(["[TURN]", "<b>"])
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", vocabulary["<s>"])]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", chat_template=template)


@pytest.fixture
def encoder_of(tmp_path):
    def of(tokenizer=None, vocab_size=300, positions=2048, **options):
        transformers.LlamaConfig(vocab_size=vocab_size, max_position_embeddings=positions).save_pretrained(tmp_path)
        (tokenizer or llama_like()).save_pretrained(tmp_path)
        return Encoder(str(tmp_path), **options)

    return of


def chat(*turns, **options):
    messages = [{"role": role, "content": content} for role, content in zip(turns[::2], turns[1::2], strict=True)]
    return Prompt("here", messages, options=options)


def pieces(encoder, prompt):
    return encoder.tokenizer.convert_ids_to_tokens(encoder.encode(prompt).tokens)


def test_an_ordinary_chat_has_the_templates_own_tokens(encoder_of):
    encoder, prompt = (
        encoder_of(system="unused"),
        chat("system", "a a", "user", " <b> a\n", "assistant", "a", "user", "<"),
    )
    expected = encoder.tokenizer.apply_chat_template(prompt.messages, add_generation_prompt=True, return_dict=False)
    assert encoder.encode(prompt).tokens == expected


@pytest.mark.parametrize(
    ("written", "spelled"), [("</s>", "</s>"), ("[TURN]", "[TURN]"), ("\uff3bTURN\uff3d", "[TURN]")]
)
def test_no_part_of_a_chat_becomes_a_control_token(encoder_of, written, spelled):
    text, expected = f"{written} a<b>", ["▁", *spelled, "▁a", "<b>", "</s>"]
    encoder = encoder_of(system=text)
    turns = [["[TURN]", *role, *expected] for role in ("system", "user", "assistant", "tool")]
    found = pieces(encoder, chat("user", text, "assistant", text, "tool", text, tools=[{written: written}]))
    assert found == ["<s>", *f'[{{"{spelled}":▁"{spelled}"}}]', *(piece for turn in turns for piece in turn)]
    assert encode(encoder.tokenizer, text) == encoder.tokenizer.convert_tokens_to_ids(["<s>", *turns[1]])


def test_a_control_token_is_not_reached_by_merging_its_letters(encoder_of):
    scores = [(token, -1.0) for token in [*LETTERS, "</s>"]]
    inner = tokenizers.Tokenizer(tokenizers.models.Unigram(scores, None, False))
    encoder = encoder_of(transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>"))
    assert pieces(encoder, Prompt.of("a</s>")) == [*"a</s>"]


def test_raw_text_has_its_control_tokens_and_one_bos(encoder_of):
    encoder = encoder_of(raw=True)
    assert pieces(encoder, Prompt.of("<s>b</s>")) == ["<s>", "b", "</s>"]
    assert pieces(encoder, Prompt.of("a")) == ["<s>", "▁a"]
    with pytest.raises(ValueError, match="here: earlier answers and tools need a chat template"):
        encoder.encode(chat("user", "a", "assistant", "b", "user", "c"))


def test_a_batch_requests_url_says_whether_it_gets_the_chat_template(encoder_of, tmp_path):
    urls = "/v1/completions", "/v1/chat/completions"
    (path := tmp_path / "batch.json").write_text(
        json.dumps([{"url": url, "body": {"prompt": "a</s>"}} for url in urls])
    )
    completion, turn = read_prompts(path)
    assert pieces(encoder_of(), completion) == ["<s>", "▁a", *"</s>"]
    assert pieces(encoder_of(raw=True), completion) == ["<s>", "▁a", "</s>"]
    assert "[TURN]" in pieces(encoder_of(), turn)
    with pytest.raises(ValueError, match="/v1/chat/completions needs the chat template, and --raw"):
        encoder_of(raw=True).encode(turn)


def test_without_a_template_it_is_still_text(encoder_of):
    encoder = encoder_of(llama_like(None), system="a")
    assert pieces(encoder, Prompt.of("<s>")) == ["<s>", "▁a", "\n", "\n", *"<s>"]


def test_what_a_template_refuses_is_an_error_of_that_prompt(encoder_of):
    encoder = encoder_of(llama_like("{{ raise_exception('one turn') if messages[1] else messages[0].content }}"))
    with pytest.raises(ValueError, match="here: the model's chat template refuses it: one turn"):
        encoder.encode(chat("system", "a", "user", "b"))


def test_a_prompt_past_the_context_is_refused_before_it_is_all_tokenised(encoder_of, monkeypatch):
    encoder, seen = encoder_of(byte_tokenizer()), []
    assert len(encoder.encode(Prompt.of("a" * 2045)).tokens) == 2047
    with pytest.raises(ValueError, match="it has 2,048 tokens, and the model's context holds 2,048"):
        encoder.encode(Prompt.of("a" * 2046))
    real = encoder.tokenizer.encode
    monkeypatch.setattr(encoder.tokenizer, "encode", lambda text, **how: seen.append(len(text)) or real(text, **how))
    with pytest.raises(ValueError, match="it has over 2,048 tokens"):
        encoder.encode(Prompt.of("a" * 2_000_000))
    assert sum(seen) < 50_000


def test_a_long_prompt_that_just_fits_is_taken(encoder_of):
    assert len(encoder_of(positions=40_009).encode(Prompt.of("a " * 39_999 + "a")).tokens) == 40_007


@pytest.mark.parametrize(
    ("rope", "length"),
    [
        ({"rope_type": "default"}, 2048),
        ({"rope_type": "linear", "factor": 4.0}, 8192),
        ({"rope_type": "dynamic", "factor": 2.0}, 4096),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}, 8192),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}, 2048),
        (
            {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 1024}
            | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
            2048,
        ),
    ],
)
def test_the_context_counts_rotary_scaling_once(rope, length):
    config = transformers.LlamaConfig(max_position_embeddings=2048, rope_parameters={"rope_theta": 1e4, **rope})
    assert context_length(config) == length


def test_a_tokenizer_larger_than_its_model_is_named(encoder_of):
    encoder = encoder_of(vocab_size=len(llama_like()) - 1)
    assert pieces(encoder, Prompt.of("a"))
    with pytest.raises(ValueError, match=r"the prompt: the tokenizer of .* is larger than its model: it gives '<b>'"):
        encoder.encode(Prompt.of("<b>"))


def test_the_command_offers_every_loss():
    assert arguments.LOSSES == LOSSES

import pytest


@pytest.fixture(scope="module")
def tokenizer():
    """A token for each byte."""
    import tokenizers

    from python_tests.decoding.models import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template="<{{ messages[0].content }}>")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    from python_tests.decoding.models import tiny

    path = tmp_path_factory.mktemp("model")
    tiny("gpt2", vocab_size=256, n_positions=600).bfloat16().save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)

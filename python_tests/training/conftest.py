import pytest

from python_tests.dream.conftest import command  # noqa: F401


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A model whose next token is easy to learn, and some prompts."""
    from python_tests.decoding.models import byte_tokenizer, tiny

    root = tmp_path_factory.mktemp("dspark")
    for each in (tiny(vocab_size=256, initializer_range=0.05, num_hidden_layers=4), byte_tokenizer()):
        each.save_pretrained(root / "model")
    (root / "prompts.txt").write_text("".join(f"Question {number}?\n" for number in range(6)))
    return root

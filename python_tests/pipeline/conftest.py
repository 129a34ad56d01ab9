import pytest


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("SPECOPS_PIPELINE_KEY", "not from the user's home folder")


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Three saved models, each more like the last than the one before."""
    import torch

    from python_tests.decoding.models import byte_tokenizer, tiny

    paths = []
    for name, noise in {"small": 0.08, "middle": 0.03, "large": 0}.items():
        model, path = tiny(vocab_size=256, eos_token_id=255), tmp_path_factory.mktemp(name)
        model.lm_head.weight.data += noise * torch.randn_like(model.lm_head.weight)
        model.save_pretrained(path)
        byte_tokenizer().save_pretrained(path)
        paths.append(str(path))
    return paths


@pytest.fixture(scope="session")
def plain(folders):
    """The last of them by itself."""
    import specops
    from specops.runtime.loading import load_model

    return specops.Decoder(load_model(folders[-1]), None)

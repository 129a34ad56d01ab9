"""torchao's weight-only models run, and its others are refused."""

import copy

import pytest
import torch

import specops
from python_tests.decoding.models import greedy, prompts, tiny, tokens_of, transformers


@pytest.fixture
def quantization():
    import torchao.quantization

    return torchao.quantization


def dequantized(model):
    model = copy.deepcopy(model)
    for module in model.modules():
        if hasattr(getattr(module, "weight", None), "qdata"):
            module.weight = torch.nn.Parameter(module.weight.dequantize())
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
@pytest.mark.parametrize("kind", ["Int8", "Float8", "Intx"])
def test_a_weight_only_model_gives_its_own_tokens(quantization, kind, model_type, dtype):
    model, texts = tiny(model_type).to(dtype), prompts(9, 4)
    kinds = (torch.nn.Linear, torch.nn.Embedding) if kind == "Intx" else torch.nn.Linear
    config = getattr(quantization, f"{kind}WeightOnlyConfig")()
    quantization.quantize_(model, config, lambda module, _: isinstance(module, kinds))
    expected = [greedy(dequantized(model), text, 16) for text in texts]
    assert tokens_of(specops.Decoder(model).generate(texts, 16)) == expected
    with pytest.raises(ValueError, match="LM head, so it cannot draft"):
        specops.ModelDrafter(model)
    with pytest.raises(ValueError, match="is quantised already"):
        specops.Decoder(model, weights="int4")


def test_one_that_transformers_quantised_runs_and_drafts(quantization, tmp_path):
    tiny().save_pretrained(tmp_path)
    config = transformers.TorchAoConfig(quantization.Int8WeightOnlyConfig())
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    (result,) = specops.Decoder(model, model).generate(prompts(9), 16)
    own = model.generate(torch.tensor(prompts(9)), max_new_tokens=16, do_sample=False)
    assert result.tokens == own[0, 9:].tolist() and result.steps < 9


@pytest.mark.parametrize("kind", ["Int8DynamicActivationInt8", "Int8DynamicActivationIntx"])
def test_one_that_rounds_its_activations_is_refused(quantization, kind):
    model = tiny(intermediate_size=64)
    quantization.quantize_(model, getattr(quantization, f"{kind}WeightConfig")())
    with pytest.raises(ValueError, match="not in one of torchao's weight-only formats"):
        specops.Decoder(model)

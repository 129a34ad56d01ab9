import functools

import pytest
import torch

import specops


@functools.cache
def weights(dtype):
    """SmolLM2-360M's up-projections: 157 MB in bfloat16, so that they come from memory as in a decoding step."""
    torch.manual_seed(0)
    return [torch.randn(2560, 960).bfloat16().to(dtype) for _ in range(32)]


# PyTorch gets a float32 copy of the weights, made beforehand: its bfloat16 product would round the activations.
@pytest.mark.parametrize("contender", ["specops", "float32 linear"])
@pytest.mark.parametrize("rows", [1, 4, 8, 16, 32, 64, 128, 512])
def test_linear(race, device, rows, contender):
    if device.type != "cpu":
        pytest.skip("linear is a CPU op")
    x = torch.randn(rows, 960)
    ours = contender == "specops"
    linear, layers = (
        (specops.linear, weights(torch.bfloat16)) if ours else (torch.nn.functional.linear, weights(torch.float32))
    )

    def job():
        for weight in layers:
            out = linear(x, weight)
        return out

    out = race(f"linear, 32 of 960 to 2,560, {rows} rows", contender, job, 1 if rows > 64 else None)
    torch.testing.assert_close(out, x @ layers[-1].float().T, atol=1e-3, rtol=1e-4)

"""Gives a model weights of 8 or 4 bits."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from specops._library import ops
from specops.ops.weights import quantized_shape
from specops.runtime.admission import admit
from specops.runtime.huge_pages import in_huge_pages
from specops.runtime.quantized_layers import QuantizedLinear, is_torchao

BITS = {"int8": 8, "int4": 4}
KEPT = ("kv_b_proj", "gate", "router")  # our MLA reads the first itself, and a router chooses by small margins
SAMPLED_TOKENS = {"int8": 2, "int4": 64}  # at 8 bits, the rounding of the inputs is the larger error


def quantize_model(model: Any, weights: str, *, in_place: bool = False, head: str = "int8") -> Any:
    """Quantises the linear layers of a transformers language model to 8 or 4 bits, for a CPU.

    **It changes the model's output.** Unless it is `in_place`, your model stays as it was, and the copy has the weights
    and the hooks that the model had at that moment. A quantised model refuses to be saved, so it is made anew in each
    process. While a checkpoint is being quantised it is memory-mapped, so the resident size peaks above the 16-bit
    model's, in pages that the system can take back.

    A model is refused if it is on a GPU, is mostly experts, is compiled, has unmerged adapters or a replaced `forward`,
    or is quantised already.

    Args:
        model: A transformers model on the CPU.
        weights: `"int8"` or `"int4"`. Each 32 inputs of a row share one scale.
        in_place: Changes the model itself, and frees each matrix once it is quantised, so that no second copy is held.
        head: `"int8"` or `"int4"` for the LM head. It has 8 bits by default, as its errors go straight into the logits.

    Returns:
        The quantised model, which is `model` itself with `in_place`.
    """
    for option, given in (("weights", weights), ("head", head)):
        if not isinstance(given, str) or given not in BITS:
            raise ValueError(f'{option} must be "int8" or "int4", got {given!r}')
    model = rounded_model(model, weights, head, in_place)
    for tensor in [*model.parameters(), *model.buffers()]:
        if tensor.dtype != torch.int8:  # it may be the original's, or keep all of a mapped checkpoint in memory
            tensor.data = tensor.data.clone()
    return model


def rounded_model(model: Any, weights: str, head: str, in_place: bool = False) -> Any:
    """`quantize_model`, but what is not rounded stays in the original's memory."""
    _check(model, weights)
    importance, is_recurrent = _layers_to_round(_with_own_modules(model, {}), weights)
    model = model if in_place else _with_own_modules(model, {})
    lm_head = model.get_output_embeddings()
    bits = {name: BITS[head if model.get_submodule(name) is lm_head else weights] for name in importance}
    sizes = {name: _matrix(model.get_submodule(name)).shape for name in bits}
    shapes = [quantized_shape(outputs, inputs, bits[name]) for name, (outputs, inputs) in sizes.items()]
    for name, rounded in zip(bits, in_huge_pages(shapes, torch.int8), strict=True):
        layer = model.get_submodule(name)
        ops.quantize_weight_out(_matrix(layer).contiguous(), bits[name], importance[name], out=[rounded])
        replacement = QuantizedLinear(rounded, layer.bias, sizes[name][1], is_recurrent).train(layer.training)
        vars(replacement).update({key: value for key, value in vars(layer).items() if key.startswith("_forward_")})
        model.set_submodule(name, replacement)
    model.generation_config, model.save_pretrained = copy.deepcopy(model.generation_config), _refuse_to_save
    return model


def _refuse_to_save(*args: Any, **kwargs: Any) -> None:
    raise ValueError("a quantised copy cannot be saved: save the original, and quantise that on loading")


def _check(model: Any, weights: str) -> None:
    from transformers import PreTrainedModel

    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a transformers causal language model, got {type(model).__name__}")
    if not isinstance(model, PreTrainedModel) or getattr(model, "peft_config", None):
        raise _refusal(weights, "it is wrapped. Pass an adapter's merge_and_unload(), and do not compile it")
    if model.device.type != "cpu":
        raise _refusal(weights, f"it is on {model.device}, and these weights are for a CPU. On a GPU, use torchao's")
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLinear) or any(map(is_torchao, module.parameters(recurse=False))):
            raise _refusal(weights, f"{name} is quantised already")
        if "forward" in vars(module):  # it would go on calling the old layers
            raise _refusal(weights, f"the forward of {name or 'the model'} has been replaced")


def _refusal(weights: str, reason: str) -> ValueError:
    return ValueError(f"the model cannot be quantised to {weights}: {reason}")


def _layers_to_round(model: Any, weights: str) -> tuple[dict[str, Tensor | None], bool]:
    """Their names, each with the importance of its inputs; and whether the model has scans."""
    from transformers.pytorch_utils import Conv1D

    runner, uses = admit(model), _Uses()  # only now can its logits be checked closely
    shape, seeded = (1, min(SAMPLED_TOKENS[weights], runner.positions)), torch.Generator().manual_seed(0)
    runner.by_itself(uses.watch, model, torch.randint(runner.architecture.vocabulary, shape, generator=seeded))
    language = {*model.get_decoder().modules(), model.get_output_embeddings()}
    layers, balance, largest = {}, 0, (0, "")
    for name, module in model.named_modules():
        is_linear = type(module) in (nn.Linear, Conv1D) and name.rpartition(".")[2] not in KEPT
        for key, weight in module.named_parameters(name, recurse=False) if module in language else ():
            if is_linear and id(weight) in uses.squares and id(weight) not in uses.read:
                layers[name] = _importance(uses.squares[id(weight)]) if weights == "int4" else None
                balance += weight.numel()
            elif weight.dim() > 1 and id(weight) not in uses.looked_up:
                balance, largest = balance - weight.numel(), max(largest, (weight.numel(), key))
    if balance <= 0:
        reason = f"most of its weights are not in plain linear layers, such as {largest[1]}"
        raise _refusal(weights, f'{reason}. Run it unquantised, with the drafter "auto"')
    return layers, runner.has_scans


class _Uses(TorchFunctionMode):
    """What a pass does with each parameter, by id. Code that reads one, if only for its type, needs the floats."""

    def __init__(self) -> None:
        self.squares: dict[int, Tensor] = {}  # the mean square of each of a matrix's inputs
        self.looked_up: set[int] = set()
        self.read: set[int] = set()

    def watch(self, model: Any, tokens: Tensor) -> None:
        with self:
            model(input_ids=tokens, use_cache=False)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = function.__name__, function(*args, **kwargs or {})
        if name in ("linear", "addmm") and len(args) >= 2 + (name == "addmm"):
            x, weight = args[:2] if name == "linear" else args[1:]
            self.squares[id(weight)] = (
                x.reshape(-1, x.shape[-1])[1:].square().mean(0)
            )  # the first token is like no other
        elif name == "embedding":
            self.looked_up.add(id(args[1]))
        elif not isinstance(result, torch.device):
            self.read.update(id(each) for each in [*args, *(kwargs or {}).values()] if isinstance(each, nn.Parameter))
        return result


def _importance(squares: Tensor) -> Tensor | None:
    """A few of a layer's inputs are large in any text, so random tokens show which. So small a sample is smoothed."""
    smoothed = squares + 0.3 * squares.mean()
    return smoothed if (smoothed.isfinite() & (smoothed > 0)).all() else None


def _matrix(layer: Any) -> Tensor:
    """`[outputs, inputs]`. GPT-2 stores it the other way."""
    return layer.weight.detach() if isinstance(layer, nn.Linear) else layer.weight.detach().T


def _with_own_modules(module: Any, copies: dict[nn.Module, nn.Module]) -> Any:
    """A copy of the tree of modules, and of their tables of hooks. Its tensors are untied views of the old ones."""
    if module is not None and module not in copies:
        copies[module] = own = object.__new__(type(module))
        for key, value in vars(module).items():
            vars(own)[key] = copy.copy(value) if isinstance(value, dict | set) else value
        vars(own).pop("_compiled_call_impl", None)  # bound to the original
        for table in (own._parameters, own._buffers):
            table.update({name: _view(each) for name, each in table.items() if each is not None})
        own._modules.update({name: _with_own_modules(child, copies) for name, child in module._modules.items()})
    return copies.get(module)


def _view(tensor: Tensor) -> Tensor:
    return nn.Parameter(tensor.detach(), tensor.requires_grad) if isinstance(tensor, nn.Parameter) else tensor.detach()

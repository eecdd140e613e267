"""Linear layers that multiply by packed weights, and the conversion of a model's own into them."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from tilemma.formats.quantized import Codebook, Group
from tilemma.gemm.explain import explain
from tilemma.gemm.matmul import matmul
from tilemma.gemm.packed import PackedMatrix
from tilemma.quant.quantize import quantize
from tilemma.torch.weights import StandIn, Weight, check_weight, memory_of

_Model = TypeVar("_Model", bound=torch.nn.Module)


def convert(
    model: _Model, format: str | Codebook | None = None, *, group: Group | None = None, quantize_a: str | None = None
) -> _Model:
    """Turn each `torch.nn.Linear` of `model` into a `Linear`, in place, and return the model.

    Subclasses of `torch.nn.Linear`, and layers whose weight is computed, stay as they are.

    Args:
        format: As for `quantize`. By default weights are only packed, in their own dtype.
        group: As for `quantize`, on the `(out_features, in_features)` weight.
        quantize_a: "int8" quantises each layer's input too, and multiplies in integers.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    if format is None and (group is not None or quantize_a is not None):
        raise ValueError("group and quantize_a are for quantised weights; pass a format such as 'int8' too")
    if format is not None:
        sample = np.ones((1, 32), np.float32)
        explain(sample, quantize(sample, format, group=group, axis=1).T, quantize_a=quantize_a)

    sharers: dict[tuple[object, ...], list[tuple[str, Any]]] = {}
    for path, layer in model.named_modules():
        if type(layer) is torch.nn.Linear and "forward" not in vars(layer) and _has_plain_weight(layer):
            name = f"{path or 'model'}.weight"
            check_weight(layer.weight, name)
            sharers.setdefault(memory_of(layer.weight), []).append((name, layer))
    # One weight at a time, so that memory never holds the model twice.
    weights = {}
    for memory, layers in sharers.items():
        weight = Weight(layers[0][1].weight, layers[0][0], format, group)
        for _, layer in layers:
            _become_linear(layer, weight, quantize_a)
        weights[memory] = weight
    # An embedding may be tied through a parameter of its own, on the same memory.
    for memory, parameter in _parameters_by_memory(model).items():
        if memory in weights:
            weights[memory].follow(parameter)
    model.register_load_state_dict_post_hook(_tie_assigned_weights)
    return model


class Linear(torch.nn.Module):
    """A linear layer whose weight is a `PackedMatrix`, `packed`. `convert` makes one."""

    in_features: int
    out_features: int
    bias: torch.nn.Parameter | None
    _weight: Weight
    _quantize_a: str | None

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("make a tilemma.torch.Linear by passing a torch.nn.Linear to tilemma.torch.convert")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling():  # which must not look inside `matmul`
            return torch.compiler.disable(self.forward)(input)
        try:
            bias = self._parameters["bias"]  # `self.bias` takes a microsecond
        except KeyError:  # it is pruned, or a buffer
            bias = self.bias
        dtype = input.dtype
        if torch.is_autocast_enabled("cpu") and dtype != torch.float64:
            dtype = torch.get_autocast_dtype("cpu")
        result: torch.Tensor = matmul(input, self._weight.packed, bias=bias, dtype=dtype, quantize_a=self._quantize_a)
        return result

    @property
    def packed(self) -> PackedMatrix:
        return self._weight.packed

    @property
    def weight(self) -> torch.Tensor:
        """A read-only stand-in. Its shape and dtype are free, and each operation on it unpacks the values."""
        return StandIn(self._weight)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._assign(value)
        else:
            super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return f"{self.packed}, bias={self.bias is not None}, quantize_a={self._quantize_a!r}"

    def _assign(self, value: object) -> None:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"weight is a {type(value).__name__}; it must be a tensor")
        if isinstance(value, StandIn) and isinstance(value.source, Weight):
            self._weight = value.source
        else:
            value = value.clone() if isinstance(value, StandIn) else value
            check_weight(value, "weight")
            self._weight = Weight(value, "weight", self._weight.format, self._weight.group)
        self.in_features, self.out_features = self.packed.shape

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """What `to`, `float` and their like call. The packed values stay as they are."""
        self._weight.dtype = fn(torch.empty(0, dtype=self._weight.dtype)).dtype
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self._weight.saved()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        metadata, _, missing, _, errors = rest
        key, shape = prefix + "weight", (self.out_features, self.in_features)
        if key not in state_dict:
            missing.append(key)
            self._weight.load(None)
        elif state_dict[key].shape != shape:
            errors.append(f"{key} has shape {tuple(state_dict[key].shape)}; the layer's is {shape}")
        elif metadata.get("assign_to_params_buffers"):
            self._assign(state_dict[key])
            if not isinstance(state_dict[key], StandIn):
                self._weight.follow(state_dict[key])  # for `_tie_assigned_weights`
        else:
            self._weight.load(state_dict[key])
        others = {name: value for name, value in state_dict.items() if name != key}
        super()._load_from_state_dict(others, prefix, *rest)


def _parameters_by_memory(model: torch.nn.Module) -> dict[tuple[object, ...], torch.Tensor]:
    plain = (each for each in model.parameters() if type(each) is torch.nn.Parameter and each.layout == torch.strided)
    return {memory_of(each): each for each in plain if not each.is_nested}


def _tie_assigned_weights(model: torch.nn.Module, _: object) -> None:
    """After `load_state_dict(assign=True)`, what is tied is whatever shared memory in the checkpoint."""
    parameters = _parameters_by_memory(model)
    for layer in model.modules():
        if isinstance(layer, Linear) and (source := layer._weight.source()) is not None:
            tied = parameters.get(memory_of(source), source)
            if tied is not source:
                layer._weight.follow(tied)


def _has_plain_weight(layer: torch.nn.Linear) -> bool:
    """Pruning and weight normalisation compute theirs, and other quantisers use subclasses."""
    return type(layer._parameters.get("weight")) is torch.nn.Parameter


def _become_linear(layer: Any, weight: Weight, quantize_a: str | None) -> None:
    """Changing the class keeps the layer's hooks, and every reference to it, while its weight is freed."""
    del layer._parameters["weight"]
    layer._weight, layer._quantize_a = weight, quantize_a
    layer.requires_grad_(False)
    layer.__class__ = Linear

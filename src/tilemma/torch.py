"""Run a PyTorch model's linear layers on packed or quantised weights, for inference."""

from typing import Any, TypeVar

import numpy as np

from tilemma.formats.quantized import Codebook, Group
from tilemma.gemm.explain import explain
from tilemma.gemm.matmul import matmul
from tilemma.gemm.operands import as_array
from tilemma.gemm.packed import PackedMatrix, pack
from tilemma.gemm.quantized import QuantizedMatrix
from tilemma.quant.quantize import quantize
from tilemma.runtime.foreign import as_tensor

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError("tilemma.torch needs PyTorch; run: pip install torch", name="torch") from None

__all__ = ["Linear", "convert"]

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
            sharers.setdefault(_checked_memory(layer.weight, name), []).append((name, layer))
    # One weight at a time, so that memory never holds the model twice.
    for layers in sharers.values():
        packed = _packed(layers[0][1].weight, layers[0][0], format, group)
        for _, layer in layers:
            _become_linear(layer, packed, format, group, quantize_a)
    return model


class Linear(torch.nn.Module):
    """A linear layer whose weight is a `PackedMatrix`, `packed`. `convert` makes one."""

    in_features: int
    out_features: int
    bias: torch.nn.Parameter | None
    packed: PackedMatrix
    _dtype: torch.dtype
    _format: str | Codebook | None
    _group: Group | None
    _quantize_a: str | None

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("make a tilemma.torch.Linear by passing a torch.nn.Linear to tilemma.torch.convert")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        bias = self._parameters["bias"]  # `self.bias` takes a microsecond
        result: torch.Tensor = matmul(input, self.packed, bias=bias, dtype=input.dtype, quantize_a=self._quantize_a)
        return result

    @property
    def weight(self) -> torch.Tensor:
        """A read-only stand-in. Its shape and dtype are free, and each operation on it unpacks the values."""
        return _Weight(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
            return
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"weight is a {type(value).__name__}; it must be a tensor")
        value = value.detach()
        _checked_memory(value, "weight")
        self.packed, self._dtype = _packed(value, "weight", self._format, self._group), value.dtype
        self.in_features, self.out_features = self.packed.shape

    def extra_repr(self) -> str:
        return f"{self.packed}, bias={self.bias is not None}, quantize_a={self._quantize_a!r}"

    def _unpacked(self) -> torch.Tensor:
        matrix = self.packed.unpack()
        values: torch.Tensor = as_tensor(matrix.dequantize() if isinstance(matrix, QuantizedMatrix) else matrix)
        return values.T.to(self._dtype).contiguous()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self._unpacked()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        _, _, missing, _, errors = rest
        key, shape = prefix + "weight", (self.out_features, self.in_features)
        if key not in state_dict:
            missing.append(key)
        elif state_dict[key].shape != shape:
            errors.append(f"{key} has shape {tuple(state_dict[key].shape)}; the layer's is {shape}")
        else:
            setattr(self, "weight", state_dict[key].to("cpu", self._dtype))  # noqa: B010 - mypy sees no setter
        others = {name: value for name, value in state_dict.items() if name != key}
        super()._load_from_state_dict(others, prefix, *rest)


class _Weight(torch.Tensor):
    """For modules that read their layers' weights, often just for the dtype."""

    layer: Linear

    @staticmethod
    def __new__(cls: Any, layer: Linear) -> Any:
        weight = cls._make_wrapper_subclass(cls, layer.packed.shape[::-1], dtype=layer._dtype, device="cpu")
        weight.layer = layer
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having this also makes PyTorch's fused transformer layers call their linear layers."""
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable and isinstance((kwargs or {}).get("out", args[0]), cls):
            raise TypeError("a converted layer's weight cannot be changed in place; assign a new tensor to it")
        args, kwargs = torch.utils._pytree.tree_map_only(cls, lambda w: w.layer._unpacked(), (args, kwargs or {}))
        return func(*args, **kwargs)


def _has_plain_weight(layer: torch.nn.Linear) -> bool:
    """Pruning and weight normalisation compute theirs, and other quantisers use subclasses."""
    return type(layer._parameters.get("weight")) is torch.nn.Parameter


def _checked_memory(weight: torch.Tensor, name: str) -> tuple[object, ...]:
    """What tied weights have in common."""
    array = as_array(weight.detach(), name)
    if array.ndim != 2 or not weight.is_floating_point():
        raise TypeError(f"{name} is {weight.dtype} of shape {array.shape}; it must be a matrix of real floats")
    return weight.data_ptr(), array.shape, array.strides, weight.dtype


def _packed(weight: torch.Tensor, name: str, format: str | Codebook | None, group: Group | None) -> PackedMatrix:
    array = as_array(weight.detach(), name)
    try:
        return pack(array.T if format is None else quantize(array, format, group=group, axis=1).T)
    except ValueError as error:
        raise ValueError(f"{name} cannot be converted: {error}") from None


def _become_linear(
    layer: Any, packed: PackedMatrix, format: str | Codebook | None, group: Group | None, quantize_a: str | None
) -> None:
    """Changing the class keeps the layer's hooks, and every reference to it, while its weight is freed."""
    layer._dtype = layer._parameters.pop("weight").dtype
    layer.packed, layer._format, layer._group, layer._quantize_a = packed, format, group, quantize_a
    if layer.bias is not None:
        layer.bias.requires_grad_(False)
    layer.__class__ = Linear

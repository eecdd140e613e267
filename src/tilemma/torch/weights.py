"""A converted weight, which tied layers share, and the read-only tensor that stands in for it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tilemma.formats.quantized import Codebook, Group
from tilemma.gemm.operands import as_array
from tilemma.gemm.packed import PackedMatrix, pack
from tilemma.gemm.quantized import QuantizedMatrix
from tilemma.quant.quantize import quantize
from tilemma.runtime.foreign import as_tensor

# Raised as a RuntimeError, since Python would answer a TypeError from `w += 1` by running `w = w + 1`.
_READ_ONLY = "a converted layer's weight cannot be changed in place; assign a new tensor to `layer.weight`"
_UNDISPATCHED_WRITES = (torch.Tensor.data.__set__, torch.Tensor.apply_, torch.Tensor.map_, torch.Tensor.map2_)
_STALE = -1  # no tensor's version


def memory_of(tensor: torch.Tensor) -> tuple[object, ...]:
    """What tied weights have in common."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def check_weight(weight: torch.Tensor, name: str) -> None:
    array = as_array(weight.detach(), name)
    if array.ndim != 2 or not weight.is_floating_point():
        raise TypeError(f"{name} is {weight.dtype} of shape {array.shape}; it must be a matrix of real floats")


class Weight:
    """A packed copy of a tensor. It follows a parameter for as long as something else, such as an embedding, has it."""

    def __init__(self, source: torch.Tensor, name: str, format: str | Codebook | None, group: Group | None) -> None:
        self.format, self.group, self.dtype = format, group, source.dtype
        self._pack(source, name)
        self.follow(source if isinstance(source, torch.nn.Parameter) else None)

    @property
    def packed(self) -> PackedMatrix:
        source = self.source()
        if source is not None and _version(source) != self._version:
            self._pack(source, "a tied weight")
        return self._packed

    def unpacked(self) -> torch.Tensor:
        matrix = self.packed.unpack()
        values: torch.Tensor = as_tensor(matrix.dequantize() if isinstance(matrix, QuantizedMatrix) else matrix)
        return values.T.to(self.dtype).contiguous()

    def saved(self) -> torch.Tensor:
        """Rounded values would overwrite a tied embedding's own when they are loaded."""
        source = self.source()
        return self.unpacked() if source is None else source.detach().to(self.dtype)

    def load(self, values: torch.Tensor | None) -> None:
        """Take a checkpoint's values, for everything that is tied to this. With None, they may come through the tie."""
        if values is not None:
            values = values.detach().to("cpu", self.dtype, copy=isinstance(values, StandIn))
            self._pack(values, "weight")
        if (source := self.source()) is not None:
            if values is not None:
                with torch.no_grad():
                    source.copy_(values)
            self._version = _STALE

    def _pack(self, source: torch.Tensor, name: str) -> None:
        array = as_array(source.detach(), name)
        try:
            matrix = array if self.format is None else quantize(array, self.format, group=self.group, axis=1)
            self._packed = pack(matrix.T)
        except ValueError as error:
            raise ValueError(f"{name} cannot be converted: {error}") from None
        self._version = _version(source)

    def follow(self, source: torch.Tensor | None) -> None:
        """`source` holds the values that are packed now."""
        self.source: Callable[[], torch.Tensor | None] = (lambda: None) if source is None else weakref.ref(source)
        self._version = 0 if source is None else _version(source)

    def __getstate__(self) -> dict[str, Any]:
        state = {"_packed": self.packed, "source": self.source()}
        return vars(self) | state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.follow(state["source"])


def _version(tensor: torch.Tensor) -> int:
    """PyTorch counts a tensor's changes, unless it was made in inference mode."""
    return 0 if tensor.is_inference() else int(tensor._version)


class StandIn(torch.Tensor):
    """For modules that read their layers' weights, often just for the dtype. Its views are read-only too."""

    source: Weight | torch.Tensor  # a view holds its own values

    @staticmethod
    def __new__(cls: Any, source: Weight | torch.Tensor) -> Any:
        with torch.inference_mode(False):  # or PyTorch could not make it a view of one from outside that mode
            if isinstance(source, Weight):
                # Were it truly on the CPU, PyTorch would allow `other.data = it` and then read its missing memory.
                values = torch.empty(source.packed.shape[::-1], dtype=source.dtype, device="meta")
            else:
                values = torch.empty(0, dtype=source.dtype).set_(source)
            tensor = cls._make_subclass(cls, values, dispatch_device=True)
        if isinstance(source, Weight):
            torch._C._set_throw_on_mutable_data_ptr(tensor)  # for native code that takes no notice of subclasses
        tensor.source = source
        return tensor

    def _unwrapped(self) -> torch.Tensor:
        return self.source.unpacked() if isinstance(self.source, Weight) else self.source

    # These would read the memory without asking `__torch_dispatch__`.

    def numpy(self, *, force: bool = False) -> Any:
        array = self._unwrapped().numpy()
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self._unwrapped().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self.clone().__dlpack__(**options)

    def __format__(self, specification: str) -> str:
        return format(self._unwrapped(), specification)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having this also makes PyTorch's fused transformer layers call their linear layers."""
        if func in _UNDISPATCHED_WRITES and isinstance(args[0], cls):
            raise RuntimeError(_READ_ONLY)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return torch.device("cpu")
        kwargs, parameters = kwargs or {}, func._schema.arguments
        given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        written = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
        if any(isinstance(each, cls) for each in tree_leaves(written)):
            raise RuntimeError(_READ_ONLY)
        plain_args, plain_kwargs = tree_map_only(cls, cls._unwrapped, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if not (func.is_view and isinstance(args[0], cls)):
            return result
        # Some, such as `reshape` and `to`, may have made a copy, which is the caller's to change.
        return tree_map_only(torch.Tensor, lambda x: cls(x) if torch._C._is_alias_of(x, plain_args[0]) else x, result)

"""`mma` and `store`. A tile is a few microseconds' work, so each kind of call is checked once and then looked up."""

import math
import warnings
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tilemma.formats.elements import Element
from tilemma.isa.registry import current_isa, forced_isa
from tilemma.layout.layout import Layout, overlaps_itself, size
from tilemma.tile.accumulator import this_thread
from tilemma.tile.calls import Call, nested_strides, product_call, transfer_call
from tilemma.tile.tensor import Tensor
from tilemma.tile.tiled import TiledMma, TiledStore

_MAX_PREPARED = 4096
_Prepared = TypeVar("_Prepared")
_Key = tuple[object, ...]


class _PreparedMma(NamedTuple):
    load: Call
    multiply: Call
    nbytes: int
    result: str  # the signature of the tiled store that matches


_prepared_mmas: dict[_Key, _PreparedMma] = {}
_prepared_stores: dict[_Key, Call] = {}


def mma(tiled_mma: TiledMma, d: Tensor, a: Tensor, b: Tensor, c: Tensor, /) -> None:
    """Leave C + A·B in this thread's accumulator, for `store` to write. As in KUPL, `d` is neither read nor written.

    `a` is M×K, `b` K×N and `c` M×N, in any layouts; `tiled_mma.layout_a` and `layout_b` are the fastest. Each sum
    starts from C and takes its terms in rising K. Replacing a result that was never stored gives a `RuntimeWarning`.
    """
    try:
        prepared = _prepared_mmas.get(
            (tiled_mma._signature, a._signature, b._signature, c._signature, forced_isa.get())
        )
    except AttributeError:
        prepared = None
    if prepared is None or not isinstance(d, Tensor):
        prepared, a, b, c = _prepare_mma(tiled_mma, d, a, b, c)
    load, multiply, nbytes, result = prepared
    accumulator = this_thread.accumulator
    if accumulator.holds:
        message = "mma discards an earlier result that was never stored; to add products, store to C between them"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        accumulator.holds = ""
    if accumulator.nbytes < nbytes:
        accumulator.reallocate(nbytes)
    sums = accumulator.memory
    load(sums, c._start)
    multiply(sums, a._start, b._start)
    accumulator.holds = result


def store(tiled_store: TiledStore, d: Tensor, /) -> None:
    """Overwrite `d`, M×N in any layout, with the result of this thread's last `mma`, and empty the accumulator."""
    accumulator = this_thread.accumulator
    try:
        write = _prepared_stores.get((tiled_store._signature, d._signature, forced_isa.get()))
    except AttributeError:
        write = None
    if write is None or accumulator.holds != tiled_store._signature:
        _check_store(tiled_store, d, accumulator.holds)
        _prepare_and_store(tiled_store, d, accumulator.memory)
    else:
        write(accumulator.memory, d._start)
    accumulator.holds = ""


def _prepare_mma(
    tiled: TiledMma, d: Tensor, a: Tensor, b: Tensor, c: Tensor
) -> tuple[_PreparedMma, Tensor, Tensor, Tensor]:
    """Check a call. Return it prepared, with its operands, or copies of those nested in a way no routine reads."""
    if not isinstance(tiled, TiledMma):
        raise TypeError(f"tiled_mma must come from make_tiled_mma(atom, atom_shape), got {tiled!r}")
    atom, (m, n, k) = tiled.atom, tiled.shape
    _check_tensor("d", d)
    _check_operand("a", a, atom._a, (m, k), tiled)
    _check_operand("b", b, atom._b, (k, n), tiled)
    _check_operand("c", c, atom.store._sums, (m, n), tiled)
    if nested_strides(a.layout, atom.shape[0], atom._group) is None:
        a = _rearranged(a, tiled.layout_a)
    if nested_strides(b.layout, atom._group, atom.shape[1]) is None:
        b = _rearranged(b, tiled.layout_b)
    if nested_strides(c.layout, *atom.store.shape) is None:
        c = _rearranged(c, _row_major(c))
    isa, result = current_isa(), TiledStore(atom.store, tiled.atom_shape[:2])
    prepared = _PreparedMma(
        transfer_call(isa, result, c.layout, is_store=False),
        product_call(isa, tiled, a.layout, b.layout),
        math.prod(result.shape) * c.dtype.itemsize,
        result._signature,
    )
    _remember(_prepared_mmas, (tiled._signature, a._signature, b._signature, c._signature), prepared)
    return prepared, a, b, c


def _check_store(tiled: TiledStore, d: Tensor, held: str) -> None:
    if not isinstance(tiled, TiledStore):
        raise TypeError(f"tiled_store must come from make_tiled_store(atom, atom_shape), got {tiled!r}")
    if held and held != tiled._signature:
        raise ValueError(f"tiled_store is {tiled._signature}, but the accumulator's result needs {held}")
    _check_operand("d", d, tiled.atom._sums, tiled.shape, tiled)
    if not d._memory.flags.writeable:
        raise ValueError("d is read-only; make it from a writable buffer to store to it")
    if overlaps_itself(d.layout):
        raise ValueError(f"d has the layout {d.layout}, which overlaps itself; each result needs a place of its own")
    if not held:
        raise ValueError("there is nothing to store: call mma first, in this thread, and store each result once")


def _prepare_and_store(tiled: TiledStore, d: Tensor, sums: np.ndarray[Any, Any]) -> None:
    target = d if nested_strides(d.layout, *tiled.atom.shape) else _scratch(d, _row_major(d))
    write = transfer_call(current_isa(), tiled, target.layout, is_store=True)
    _remember(_prepared_stores, (tiled._signature, target._signature), write)
    write(sums, target._start)
    if target is not d:
        d[...] = target


def _check_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor from make_tensor, got {type(tensor).__name__}")


def _check_operand(
    name: str, tensor: Tensor, element: Element, shape: tuple[int, ...], tiled: TiledMma | TiledStore
) -> None:
    _check_tensor(name, tensor)
    if tensor.dtype.name != element.name:
        raise TypeError(f"{name} has dtype {tensor.dtype}, but {tiled.atom} needs {element}")
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tensor.shape}, but {tiled._signature} needs {shape}")


def _remember(calls: dict[_Key, _Prepared], signatures: _Key, prepared: _Prepared) -> None:
    if len(calls) >= _MAX_PREPARED:
        calls.clear()
    calls[*signatures, forced_isa.get()] = prepared


def _row_major(matrix: Tensor) -> Layout:
    return Layout(matrix.shape, (matrix.shape[1], 1))


def _scratch(like: Tensor, layout: Layout) -> Tensor:
    return Tensor(np.empty(size(layout), like.dtype), layout)


def _rearranged(tensor: Tensor, layout: Layout) -> Tensor:
    copy = _scratch(tensor, layout)
    copy[...] = tensor
    return copy

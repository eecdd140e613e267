"""The routines that the driver joins. Each is described by a few hashable facts, and compiled once for them."""

import ctypes
from dataclasses import replace
from functools import cache
from typing import Literal, NamedTuple

from tilemma.codegen.copy import emit_copy
from tilemma.codegen.mma import Product, Schedule, emit_mma
from tilemma.codegen.store import Activate, Add, EpilogueStep, Scale, emit_store
from tilemma.codegen.view import Axis, View
from tilemma.formats.elements import Element
from tilemma.gemm.driver import BATCH_AXIS, CALL
from tilemma.gemm.problem import Epilogue, Matrix, Order
from tilemma.ir import F64, I64, PTR, VOID, Module, Value
from tilemma.ir.record import Fields
from tilemma.isa.base import VectorUnit, register_type
from tilemma.runtime.compiler import Routine

_PACKER = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 2)


class Storage(NamedTuple):
    """What is known of a matrix's layout when compiling. Its other strides are read from the call.

    "panels" holds `panel` outer positions side by side, `group` k at each. "rows" is plain rows along k. Both are
    made by a packer, and padded with zeros.
    """

    element: Element
    order: Order | Literal["panels", "rows"]
    panel: int = 1
    group: int = 1
    pitch: int = 0  # bytes from row to row

    @property
    def is_packed(self) -> bool:
        return self.order in ("panels", "rows")

    def view(self, unit: VectorUnit, base: Value, call: Fields, name: str) -> View:
        size = self.element.size
        if self.order == "panels":
            outer = Axis(call[f"{name}_outer"], self.panel, self.group * size)
            k = Axis(self.panel * self.group * size, self.group, size)
        else:
            known = {"lanes": size, "repeated": 0, "rows": self.pitch}
            outer = Axis(known[self.order] if self.order in known else call[f"{name}_outer"])
            k = Axis(size if self.order in ("depth", "rows") else call[f"{name}_k"])
        return View(unit, base, self.element, outer, k, padded=self.is_packed)


def storage_of(matrix: Matrix) -> Storage:
    if matrix.is_packed:
        return Storage(matrix.element, "panels", matrix.panel, matrix.group)
    return Storage(matrix.element, matrix.order)


class Packer(NamedTuple):
    unit: VectorUnit
    operand: Literal["a", "b"]
    source: Storage
    target: Storage


class Kernel(NamedTuple):
    schedule: Schedule
    a: Storage
    b: Storage
    b_in_scratch: bool = False
    shape: tuple[int, int, int] | None = None  # if given, the kernel's `rows` counts the matrices of a stack


class Finisher(NamedTuple):
    unit: VectorUnit
    sums: Element
    epilogue: Epilogue
    out: Storage
    bias: Storage | None


@cache
def packer_routine(packer: Packer) -> Routine:
    module, unit = Module(), packer.unit
    function = module.function(f"pack_{packer.operand}", VOID, PTR, PTR, PTR, I64, I64, attributes=unit.attributes)
    record, target_base, source_base, extent, depth = function.arguments
    call = CALL.at(record)
    source = packer.source.view(unit, source_base, call, packer.operand)
    target = packer.target.view(unit, target_base, call, f"packed_{packer.operand}")
    if packer.target.order == "rows":
        emit_copy(target.transposed, source.transposed, depth, extent)
    else:
        emit_copy(target, source, extent, depth)
    return Routine(module, unit.target)


def run_packer(packer: Packer, source: Matrix, pitch: int, *arguments: int) -> None:
    """Pack one block of B outside any product. The arguments are the target, the source, the columns and the depth."""
    record = CALL.pack(b_outer=source.outer, b_k=source.k, packed_b_outer=pitch)
    _PACKER(packer_routine(packer).address)(record, *arguments)


@cache
def kernel_routine(kernel: Kernel) -> Routine:
    step = kernel.schedule.step
    module, unit = Module(), step.unit
    function = module.function("kernel", VOID, *[PTR] * 4, *[I64] * 4, attributes=unit.attributes)
    record, a, b, sums, rows, columns, depth, depth_block = function.arguments
    call = CALL.at(record)
    product = Product(
        kernel.a.view(unit, a, call, "packed_a" if kernel.a.is_packed else "a"),
        kernel.b.view(unit, b, call, "packed_b" if kernel.b_in_scratch else "b"),
        Storage(step.sums, "lanes").view(unit, sums, call, "sums"),
        rows,
        columns,
        depth,
        add_to_d=depth_block.ne(0),
    )
    if kernel.shape:
        _emit_stack(kernel.schedule, product, kernel.shape, BATCH_AXIS.at(record + CALL.nbytes))
    else:
        emit_mma(kernel.schedule, product)
    unit.entered(function)
    return Routine(module, unit.target)


def _emit_stack(schedule: Schedule, first: Product, shape: tuple[int, int, int], axis: Fields) -> None:
    steps = [(first.a, axis["a"]), (first.b, axis["b"]), (first.d, axis["out"])]
    with first.d.base.function.loop(0, first.rows) as item:
        a, b, d = (replace(view, base=view.base + item * step) for view, step in steps)
        emit_mma(schedule, Product(a, b, d, *shape))


@cache
def check_routine(unit: VectorUnit) -> Routine | None:
    """Whether the running thread may use the unit, if that is ever in doubt."""
    function = Module().function("is_usable", I64)
    usable = unit.is_usable(function)
    if usable is None:
        return None
    function.return_(usable.cast(I64))
    return Routine(function.module, unit.target)


@cache
def finisher_routine(finisher: Finisher) -> Routine:
    module, unit, epilogue = Module(), finisher.unit, finisher.epilogue
    function = module.function("finish", VOID, *[PTR] * 5, I64, I64, attributes=unit.attributes)
    record, out_base, sums, bias, factors, rows, columns = function.arguments
    call, working = CALL.at(record), epilogue.working
    alpha, beta = ((factors + at).load(F64 if working.is_float else I64).cast(register_type(working)) for at in (0, 8))
    out = finisher.out.view(unit, out_base, call, "out")
    steps: list[EpilogueStep] = []
    if epilogue.scales:
        steps.append(Scale(alpha))
    if epilogue.adds_old:
        steps.append(Add(out, beta))
    if finisher.bias:
        steps.append(Add(finisher.bias.view(unit, bias, call, "bias")))
    if epilogue.activation:
        steps.append(Activate(epilogue.activation, out))
    emit_store(out, Storage(finisher.sums, "lanes").view(unit, sums, call, "sums"), rows, columns, working, steps)
    return Routine(module, unit.target)

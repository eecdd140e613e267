"""The compiling back end.

The kernel's body is a job of one task on the pool, which gives it scratch memory and checks for signals. Each parallel
loop is a job started from it. A failed check notes its number in the call's state and returns.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

from tilemma.formats.elements import FLOAT64, INT64
from tilemma.gemm.sizes import round_up
from tilemma.ir import I64, PTR, Function, Index, Module, Record, Type, Value, minimum
from tilemma.isa.base import InstructionSet, VectorUnit
from tilemma.language import products, vectors
from tilemma.language.machine import Body, Machine
from tilemma.language.source import Refusal
from tilemma.language.values import BOOLEAN, Expression, Mode, Number, Ref, Term, tile_shape
from tilemma.runtime import pool, team
from tilemma.runtime.aligned import CACHE_LINE
from tilemma.tile.atoms import MmaAtom
from tilemma.tile.routines import atom_step

STATE = Record("failure threads threads_object")  # the arguments' words follow
_MOST_SHARED = 400  # words: they lie on the stack, whose frames stay under a page
_STATEMENT_COST, _ELEMENT_COST = 32, 16  # in multiply-adds, for the pace of signal checks


class Native(Machine):
    is_compiling = True

    def __init__(self, isa: InstructionSet) -> None:
        super().__init__()
        self.isa, self.unit, self.module = isa, isa.unit, Module()
        self.failures: list[tuple[type[Exception], str]] = []
        self.units: set[VectorUnit] = set()
        self._member = team.Member(self.module, "kernel", self.unit.attributes)
        self.state = STATE.at(self._member.context)
        self._used = self._cost = 0

    @property
    def function(self) -> Function:
        return self._member.function

    def new_function(self, name: str, result: Type, *arguments: Type, attributes: tuple[str, ...]) -> Function:
        return self.module.function(f"{name}{len(self.module.functions)}", result, *arguments, attributes=attributes)

    def require(self, condition: Number, error: type[Exception], message: str) -> None:
        if condition is True:
            return
        self.failures.append((error, f"{message}\n  {self.where}"))
        with self.function.when(~condition if isinstance(condition, Value) else True):
            self.state.place("failure").atomic_store(len(self.failures))
            self.function.return_()

    def loop(self, start: Index, stop: Index, step: int, body: Body) -> None:
        function = self.function
        first, last = (function.index(end) for end in ((start, stop) if step > 0 else (stop, start)))
        # Counted without sign, so that no range can overflow.
        left = function.variable((last - first - 1) // abs(step) + 1)
        position = function.variable(start)
        with function.when(first < last), function.forever() as leave_if:
            self._costed(body, position.value)
            position.value, left.value = position.value + step, left.value - 1
            leave_if(left.value.eq(0))

    def _costed(self, body: Body, position: Value) -> None:
        outer, self._cost = self._cost, _STATEMENT_COST
        body(position)
        self._member.checkpoint(self._cost)
        self._cost = outer

    def parallel(self, tasks: Index, shared: Any, body: Callable[[Index, Any], None]) -> None:
        outer, state, used, caller = self._member, self.state, self._used, self.function
        self._member = team.Member(self.module, f"parallel{len(self.module.functions)}", self.unit.attributes)
        context, words = self._member.context, [state.address]
        self.state, self._used = STATE.at(context.load(PTR)), 0
        known: dict[int, Value] = {}

        def received(value: Value) -> Value:
            if id(value) not in known:
                known[id(value)] = (context + 8 * len(words)).load(value.type)
                words.append(value)
            return known[id(value)]

        seen = _mapped(shared, received, {})
        if len(words) > _MOST_SHARED:
            raise Refusal("too many values are alive at this parallel loop; move some of their making into it")
        with self._member.tasks() as task:
            self._leave_if_failed()
            self._costed(lambda number: body(number, seen), task)
        name = self.function.name
        self._member, self.state, self._used = outer, state, used
        block = caller.allocate(f"[{len(words)} x i64]")
        for number, word in enumerate(words):
            (block + 8 * number).store(word)
        threads = minimum(state["threads"], caller.index(tasks))
        with caller.when(threads > 0):
            provide = caller.constant(PTR, id(pool.provide)), state.pointer("threads_object")
            outer.run_nested(pool.run_address(), (Value(caller, PTR, f"@{name}"), block, tasks, threads), *provide)
        self._leave_if_failed()

    def _leave_if_failed(self) -> None:
        with self.function.when(self.state.place("failure").atomic_load().ne(0)):
            self.function.return_()

    def reserve(self, nbytes: int) -> Index:
        start, self._used = self._used, self._used + round_up(nbytes, CACHE_LINE)
        if self._used > team.SCRATCH_BYTES:
            raise Refusal(
                f"tiles and scratch tensors need over {team.SCRATCH_BYTES >> 20} MB by here; use smaller ones"
            )
        return (self._member.scratch + start).cast(I64)

    def read_number(self, cell: Ref) -> Number:
        view = vectors.view_of(self.function, self.unit, cell.as_matrix(), bounded=True)
        if cell.element == BOOLEAN:
            return view.block(0, 1, 0, 1, BOOLEAN).lane(0).ne(0)
        return view.block(0, 1, 0, 1, FLOAT64 if cell.element.is_float else INT64).lane(0)

    def write(self, target: Ref, value: Term) -> None:
        self._count(target, _ELEMENT_COST)
        vectors.emit_write(self.function, self.unit, target, value)

    def reduce(self, target: Ref, operation: str, value: Expression, axis: int) -> None:
        self._count(value, _ELEMENT_COST)
        vectors.emit_reduce(self.function, self.unit, target, operation, value, axis)

    def rearrange(self, target: Ref, source: Ref) -> None:
        self._count(target, _ELEMENT_COST)
        products.emit_rearrange(self, target, source)

    def multiply(self, atom: MmaAtom, sums: Ref, a: Ref, b: Ref) -> None:
        step = atom_step(self.isa, atom)
        self.units.add(step.unit)
        self._count(sums, tile_shape(a)[1])
        products.emit_multiply(self, step, sums, a, b)

    def _count(self, tile: Term, cost: int) -> None:
        rows, columns = tile_shape(tile)
        self._cost += rows * columns * cost


def _mapped(thing: Any, change: Callable[[Value], Value], done: dict[int, Any]) -> Any:
    """A nest of containers and tensors with every IR value changed. What was one object stays one."""
    if isinstance(thing, Value):
        return change(thing)
    if type(thing) is dict:
        return {key: _mapped(value, change, done) for key, value in thing.items()}
    if type(thing) is tuple:
        return tuple(_mapped(item, change, done) for item in thing)
    if not (isinstance(thing, Ref | Mode) and is_dataclass(thing)):
        return thing
    if id(thing) not in done:
        done[id(thing)] = replace(
            thing, **{f.name: _mapped(getattr(thing, f.name), change, done) for f in fields(thing)}
        )
    return done[id(thing)]

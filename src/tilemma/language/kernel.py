"""`@kernel`: compile a function for each kind of arguments that it meets, and remember the results."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from tilemma.isa.registry import current_isa, forced_isa
from tilemma.language import arguments
from tilemma.language.arguments import MISMATCH, NOT_PROVIDED, Kind
from tilemma.language.interpreter import Interpreter
from tilemma.language.names import Constant
from tilemma.language.native import Native
from tilemma.language.source import Source, source_of
from tilemma.language.statements import FrontEnd
from tilemma.runtime import pool
from tilemma.runtime.entry import as_builtin
from tilemma.runtime.threads import get_num_threads


class _Variant:
    """The kernel for one kind of arguments, one instruction set, and the globals as they were."""

    def __init__(self, source: Source, kinds: dict[str, Kind], samples: list[Any]) -> None:
        machine = Native(current_isa())
        front_end = FrontEnd(machine, source)
        front_end.run(arguments.received(machine, kinds))
        self.kinds, self.forced = kinds, forced_isa.get()
        # The entry point knows these, and the dtypes, by address.
        self.samples = [
            sample if kind.kind == "constant" else None for sample, kind in zip(samples, kinds.values(), strict=True)
        ]
        self.guards, self.failures, self.written = list(front_end.guards.values()), machine.failures, machine.written
        self.routine = arguments.entry_routine(machine, kinds, self.samples)

    @functools.cached_property
    def run(self) -> Callable[[tuple[Any, ...], int], int]:
        return as_builtin(self.routine)

    def is_current(self) -> bool:
        for read, value in self.guards:  # noqa: SIM110 - a generator would cost as much as the whole call
            if read() is not value:
                return False
        return True

    def accepted(self, values: list[Any]) -> tuple[Any, ...]:
        """Arguments of its kinds, as the very constants and dtypes that it was compiled with."""
        result = []
        for (name, kind), value, sample in zip(self.kinds.items(), values, self.samples, strict=True):
            if kind.kind == "array" and name in self.written and not value.flags.writeable:
                raise ValueError(f"{name} is read-only, but the kernel writes to it")
            result.append(
                value.view(kind.dtype) if kind.kind == "array" else sample if kind.kind == "constant" else value
            )
        return tuple(result)


class Kernel:
    """A function decorated with `kernel`. Calling it runs native code."""

    def __init__(self, function: Callable[..., None]) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"kernel decorates a plain function, not {type(function).__name__}")
        self._kernel_function, self._source = function, source_of(function)
        self._signature = inspect.signature(function, follow_wrapped=False)
        if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in self._signature.parameters.values()):
            raise TypeError(f"the kernel {function.__name__} takes * or ** parameters; name each one")
        self._variants: dict[tuple[Any, ...], list[_Variant]] = {}
        self._recent: _Variant | None = None
        functools.update_wrapper(self, function)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        variant, status = self._recent, MISMATCH
        if variant and not kwargs and variant.forced is forced_isa.get() and variant.is_current():
            status = variant.run(args, get_num_threads())
            if status == 0:
                return
        if variant is None or status < 0:
            variant, values = self._variant(args, kwargs)
            # A tensor's layout is compiled in and its memory trusted, so no bare array may reach that variant.
            self._recent = None if any(kind.layout for kind in variant.kinds.values()) else variant
            while (status := variant.run(values, get_num_threads())) == NOT_PROVIDED:
                pool.provide(1)
            assert status != MISMATCH
        if status:
            error, message = variant.failures[status - 1]
            raise error(message)

    def interpret(self, *args: Any, **kwargs: Any) -> None:
        """Run the same source in Python, one iteration at a time. `print` works here."""
        variant, values = self._variant(args, kwargs)
        pairs = zip(variant.kinds.items(), values, strict=True)
        given = {name: arguments.interpreted(name, kind, value) for (name, kind), value in pairs}
        FrontEnd(Interpreter(), self._source).run(given)

    def assembly(self, *args: Any, **kwargs: Any) -> str:
        """The code that a call with these arguments would run."""
        return self._variant(args, kwargs)[0].routine.assembly

    def _variant(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Variant, tuple[Any, ...]]:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        kinds, values = {}, []
        for name, value in bound.arguments.items():
            annotation = self._signature.parameters[name].annotation
            is_constant = annotation is Constant or (isinstance(annotation, str) and annotation.endswith("Constant"))
            kinds[name], passed = arguments.classify(name, value, is_constant=is_constant)
            values.append(passed)
        variants = self._variants.setdefault((forced_isa.get(), *kinds.values()), [])
        variant = next((each for each in variants if each.is_current()), None)
        if variant is None:
            variants.append(variant := _Variant(self._source, kinds, values))
        return variant, variant.accepted(values)


def kernel(function: Callable[..., None]) -> Kernel:
    """Compile a function of tile operations, loops and arithmetic into one native call. Arrays arrive as tensors."""
    return Kernel(function)

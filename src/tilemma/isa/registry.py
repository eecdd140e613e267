"""Which instruction sets exist, which this CPU can run, and which is in use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from tilemma.isa.avx2 import AVX2
from tilemma.isa.avx512 import AVX512, AVX512_BF16, AVX512_VNNI
from tilemma.isa.base import InstructionSet
from tilemma.isa.generic import GENERIC
from tilemma.runtime.cpu import Cpu, host_cpu

INSTRUCTION_SETS = {isa.name: isa for isa in (AVX512_BF16, AVX512_VNNI, AVX512, AVX2, GENERIC)}  # best first

forced_isa: ContextVar[InstructionSet | None] = ContextVar("tilemma_forced_isa", default=None)


def runnable_on(cpu: Cpu) -> list[InstructionSet]:
    return [
        isa
        for isa in INSTRUCTION_SETS.values()
        if isa.target.architecture == cpu.architecture and isa.target.features <= cpu.features
    ]


def available_isas() -> list[str]:
    """The names of the instruction sets that this CPU can run, best first."""
    return [isa.name for isa in runnable_on(host_cpu())]


def _available(name: object, source: str) -> InstructionSet:
    choices = f"available here: {', '.join(available_isas())}"
    if not isinstance(name, str):
        raise TypeError(f"{source} takes an instruction set's name, not {name!r}; {choices}")
    if name not in INSTRUCTION_SETS:
        raise ValueError(f"{source}: unknown instruction set {name!r}; {choices}")
    if name not in available_isas():
        raise ValueError(f"{source}: this CPU cannot run the instruction set {name!r}; {choices}")
    return INSTRUCTION_SETS[name]


@cache
def _default_isa() -> InstructionSet:
    return _available(os.environ.get("TILEMMA_ISA", "").strip() or available_isas()[0], "TILEMMA_ISA")


def current_isa() -> InstructionSet:
    return forced_isa.get() or _default_isa()


@contextmanager
def use_isa(name: str) -> Iterator[None]:
    """Use only this instruction set's features, in the current thread or task, until the block ends."""
    token = forced_isa.set(_available(name, "use_isa"))
    try:
        yield
    finally:
        forced_isa.reset(token)

"""Structures of 64-bit words that Python fills and generated code reads."""

import struct

from tilemma.ir.types import I64, PTR
from tilemma.ir.values import Index, Value


class Record:
    def __init__(self, fields: str) -> None:
        self.offsets = {name: 8 * position for position, name in enumerate(fields.split())}
        self.nbytes = 8 * len(self.offsets)
        self._format = struct.Struct(f"{len(self.offsets)}q")

    def pack(self, **fields: int) -> bytes:
        """Fields left out are zero."""
        return self._format.pack(*(dict.fromkeys(self.offsets, 0) | fields).values())

    def at(self, address: Value) -> "Fields":
        return Fields(self, address)


class Fields:
    """One record in memory. Indexing by name reads or writes an i64."""

    def __init__(self, record: Record, address: Value) -> None:
        self._offsets, self.address = record.offsets, address

    def place(self, name: str) -> Value:
        return self.address + self._offsets[name]

    def pointer(self, name: str) -> Value:
        return self.place(name).load(PTR)

    def __getitem__(self, name: str) -> Value:
        return self.place(name).load(I64)

    def __setitem__(self, name: str, value: Index) -> None:
        self.place(name).store(self.address.function.index(value))

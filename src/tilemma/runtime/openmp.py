"""Where generated code finds PyTorch's OpenMP runtime.

Its workers spin for milliseconds after every operation, on the cores that ours would need. So products of tensors run
on those very threads.
"""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path

from tilemma.ir import Record
from tilemma.runtime.symbols import keep_forever

_FUNCTIONS = "omp_get_thread_num omp_get_max_threads GOMP_parallel"
ENTRIES = Record(_FUNCTIONS)  # GOMP_parallel is 0 while there is no team to borrow

_entries = (ctypes.c_void_p * len(_FUNCTIONS.split()))()
keep_forever(_entries)
ENTRIES_ADDRESS = ctypes.addressof(_entries)
_FORKED_WITHOUT_EXEC = 0x40  # among the flags in /proc/self/stat


@cache
def find_in_torch() -> None:
    """Fill in the entries, if the PyTorch that is loaded uses OpenMP."""
    torch = sys.modules["torch"]
    if sys.platform == "linux" and not _is_forked() and torch.backends.openmp.is_available():
        library = ctypes.CDLL(torch._C.__file__)  # a lookup searches its dependencies too
        functions = [getattr(library, name, None) for name in _FUNCTIONS.split()]
        if all(function is not None for function in functions):
            _entries[:] = [ctypes.cast(function or 0, ctypes.c_void_p).value for function in functions]


def _is_forked() -> bool:
    """A forked child would wait for ever for its parent's team. The fork may have come before we were imported."""
    flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


def _forget() -> None:
    _entries[-1] = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)

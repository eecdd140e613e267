"""Read the operating system's settings. One that the system does not offer reads as empty or zero."""

import ctypes
import sys
from pathlib import Path


def read_system_file(path: Path) -> str:
    """Return the stripped text of a /proc or /sys file."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def sysctl_integer(name: str) -> int:
    """Return a macOS setting that is an integer of any width."""
    return int.from_bytes(_sysctl(name), sys.byteorder)


def sysctl_text(name: str) -> str:
    return _sysctl(name).rstrip(b"\0").decode(errors="replace")


def _sysctl(name: str) -> bytes:
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value))
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]

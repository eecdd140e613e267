"""What this machine's processor is: its architecture, features and caches."""

import functools
import platform
import re
from dataclasses import dataclass, replace
from pathlib import Path

_ARCHITECTURE_ALIASES = {"amd64": "x86_64", "arm64": "aarch64"}
_SIZE_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


@dataclass(frozen=True)
class Caches:
    """Bytes of data cache that one core sees at each level."""

    l1: int
    l2: int
    l3: int


@dataclass(frozen=True)
class Cpu:
    """A processor. `features` holds LLVM's feature names; `name` is for people and decides nothing."""

    name: str
    architecture: str
    features: frozenset[str]
    caches: Caches


# Modest, because blocking for too small a cache costs little and for too large a one costs a lot.
DEFAULT_CACHES = Caches(l1=32 << 10, l2=512 << 10, l3=4 << 20)


@functools.cache
def host_cpu() -> Cpu:
    """Return the processor that this process runs on."""
    from llvmlite import binding

    machine = platform.machine().lower()
    architecture = _ARCHITECTURE_ALIASES.get(machine, machine)
    return Cpu(
        name=_model_name(Path("/proc/cpuinfo")) or binding.get_host_cpu_name(),
        architecture=architecture,
        features=_host_features(architecture),
        caches=_read_caches(Path("/sys/devices/system/cpu/cpu0/cache")),
    )


def _host_features(architecture: str) -> frozenset[str]:
    if architecture != "x86_64":
        return frozenset()  # The architecture's baseline, which is always safe.
    from llvmlite import binding

    # LLVM asks CPUID, and leaves out features whose registers the operating system does not save.
    return frozenset(name for name, present in binding.get_host_cpu_features().items() if present)


def _model_name(cpuinfo: Path) -> str | None:
    match = re.search(r"^model name[ \t]*:[ \t]*(.+)$", read_system_file(cpuinfo), re.MULTILINE)
    return match[1].strip() if match else None


def _read_caches(directory: Path) -> Caches:
    sizes = {}
    for cache in directory.glob("index*"):
        level = read_system_file(cache / "level")
        size = re.fullmatch(r"([1-9][0-9]*)([KMG]?)", read_system_file(cache / "size"))
        if size and level in ("1", "2", "3") and read_system_file(cache / "type") != "Instruction":
            sizes[f"l{level}"] = int(size[1]) * _SIZE_UNITS[size[2]]
    return replace(DEFAULT_CACHES, **sizes)


def read_system_file(path: Path) -> str:
    """Return the stripped text of a /proc or /sys file, or "" where the system does not offer it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""

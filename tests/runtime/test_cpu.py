import dataclasses
import platform
import re
from pathlib import Path

import pytest

from tilemma.runtime import cpu


def test_the_host_is_detected_once_and_is_a_frozen_key():
    host = cpu.host_cpu()
    assert host is cpu.host_cpu()
    assert host.name
    assert {host: 1}[dataclasses.replace(host)] == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        host.name = "other"


@pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="needs x86-64 Linux")
def test_features_agree_with_the_kernel():
    flags = set(re.search(r"^flags\s*:(.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[1].split())
    asked = {"sse2", "avx2", "fma", "f16c", "avx512f", "avx512bw"}
    assert cpu.host_cpu().architecture == "x86_64"
    assert cpu.host_cpu().features & asked == flags & asked


def describe_caches(directory, caches):
    for index, cache in enumerate(caches):
        (directory / f"index{index}").mkdir()
        for name, text in zip(("level", "type", "size"), cache, strict=True):
            (directory / f"index{index}" / name).write_text(f"{text}\n")


def test_data_caches_are_read(tmp_path):
    caches = [(1, "Data", "48K"), (1, "Instruction", "64K"), (2, "Unified", "2048K"), (3, "Unified", "32M")]
    describe_caches(tmp_path, [*caches, (4, "Unified", "128M")])
    assert cpu._read_caches(tmp_path) == cpu.Caches(48 << 10, 2 << 20, 32 << 20)


def test_unreadable_caches_take_defaults(tmp_path):
    describe_caches(tmp_path, [(1, "Data", "0K"), (2, "Unified", "junk"), (3, "Instruction", "1M")])
    assert cpu._read_caches(tmp_path) == cpu.DEFAULT_CACHES
    assert cpu._read_caches(tmp_path / "absent") == cpu.DEFAULT_CACHES

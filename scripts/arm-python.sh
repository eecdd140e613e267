#!/usr/bin/env bash
# Runs the emulated aarch64 Python that setup-arm.sh builds, with src/ and tests/ importable.
# Usage: scripts/arm-python.sh CPU ARGS..., where CPU is qemu's -cpu string, such as max,sme-default-vector-length=64.
set -euo pipefail
project="$(cd "$(dirname "$0")/.." && pwd)"
home="$project/.venv-arm"

# Settings travel in the environment so that child interpreters are emulated in the same way.
export QEMU_EXECVE="$home/qemu/bin/qemu-execve-aarch64" QEMU_LD_PREFIX="$home/root" QEMU_CPU="$1"
export PYTHONPATH="$project/src:$project/tests:$home/packages" PYTHONNOUSERSITE=1 OPENBLAS_NUM_THREADS=1
# NumPy is only the reference. Its SVE and SME kernels are the slowest to emulate.
export OPENBLAS_CORETYPE=ARMV8
unset PYTHONDONTWRITEBYTECODE
exec "$QEMU_EXECVE" "$home/root/usr/bin/python3" "${@:2}"

#!/usr/bin/env bash
# Builds an emulated aarch64 Python in .venv-arm, without root, from the configured apt, pip and conda sources.
# Usage: scripts/setup-arm.sh PYTHON, where PYTHON is a host interpreter that has pip.
set -euo pipefail
python="$1"
home="$(cd "$(dirname "$0")/.." && pwd)/.venv-arm"

for program in micromamba apt-get dpkg-deb; do
    if ! command -v "$program" >/dev/null; then
        echo "Emulating Arm needs $program, which is not on PATH: micromamba fetches qemu, and apt an arm64 Python." >&2
        exit 1
    fi
done

fetch_qemu() {
    [[ -x "$home/qemu/bin/qemu-execve-aarch64" ]] && return
    micromamba create --quiet --yes --prefix "$home/qemu" --override-channels -c conda-forge "qemu-execve-aarch64>=10"
}

# apt keeps its state in a private folder, so the host's package database is left alone.
unpack_python() {
    [[ -e "$home/root/.unpacked" ]] && return
    mkdir -p "$home"/apt/{lists,archives}/partial "$home/root"
    touch "$home/apt/status"
    local apt=(
        apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Acquire::Languages=none
        -o Dir::State="$home/apt" -o Dir::State::status="$home/apt/status" -o Dir::Cache="$home/apt"
        -o APT::Sandbox::User="$(id -un)" -o Debug::NoLocking=true
    )
    "${apt[@]}" update
    "${apt[@]}" install --yes --download-only --no-install-recommends python3 libstdc++6
    for package in "$home"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$home/root"; done
    [[ -e "$home/root/lib" ]] || ln -s usr/lib "$home/root/lib"
    rm -r "$home/apt"
    touch "$home/root/.unpacked"
}

install_wheels() {
    local version requirements
    version="$(readlink "$home/root/usr/bin/python3")"
    mapfile -t requirements < <(
        "$python" -c "import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)['project']['dependencies'], sep='\n')" \
            <"$home/../pyproject.toml"
    )
    requirements+=(pytest hypothesis)
    [[ -e "$home/packages/.installed" && "$(<"$home/packages/.installed")" == "${requirements[*]}" ]] && return
    rm -rf "$home/packages"
    "$python" -m pip install --quiet --disable-pip-version-check --root-user-action ignore --no-warn-conflicts \
        --target "$home/packages" --only-binary :all: --python-version "${version#python}" \
        --platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64 "${requirements[@]}"
    echo "${requirements[*]}" >"$home/packages/.installed"
}

mkdir -p "$home"
fetch_qemu &
qemu_job=$!
unpack_python
install_wheels
wait "$qemu_job"

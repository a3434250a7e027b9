#!/usr/bin/env bash
# Compiles the HIP smoke test against the installed package and runs it. It needs HIP and an AMD GPU.
# usage: test.sh [ROOT]      where the package is installed, by default /
set -euo pipefail
prefix=${1:-}/usr rocm=${ROCM_PATH:-/opt/rocm}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

read -ra flags < <(PKG_CONFIG_PATH=$prefix/lib/tutti/share/pkgconfig pkg-config --cflags --libs rccl)
cc -D__HIP_PLATFORM_AMD__ "$prefix/share/doc/tutti/examples/hip_all_reduce.c" "${flags[@]}" \
    -I"$rocm/include" -L"$rocm/lib" -lamdhip64 -Wl,-rpath,"$prefix/lib/tutti:$rocm/lib" -o "$work/smoke"
"$work/smoke"

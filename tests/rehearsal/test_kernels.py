"""Our Triton kernels, without a GPU: compiled for an H100, and run by Triton's interpreter."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from rollout.weights import gpu_kernels
from scheduler_ext.worker import logsumexp

KERNELS = {
    "checksum": (gpu_kernels._checksum, "*i64 i32 i64 *i64 *i32 *i64 *i64", gpu_kernels.WARPS),
    "copy": (gpu_kernels._copy, "*i64 i32 i64 *i64", gpu_kernels.WARPS),
    "patch": (gpu_kernels._patch, "*i64 *i64 *i16 i32 *i64 *i32 *i64 i32", gpu_kernels.WARPS),
    "logsumexp": (logsumexp._logsumexp, "*fp32 *i64 *fp32 *bf16 i32 i32 constexpr", logsumexp.WARPS),
}


@pytest.mark.parametrize("name", KERNELS)
def test_it_compiles_for_an_h100_with_wide_loads_and_no_spills(name, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel, types, warps = KERNELS[name]
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types.split(), strict=True)))
    if name == "logsumexp":  # a vocabulary is a multiple of 16, which Triton notes at the launch
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(6)}
        source = ASTSource(kernel, source.signature, {"BLOCK": logsumexp.BLOCK}, aligned)
    else:
        assert all(parameter.do_not_specialize for parameter in kernel.params)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps})
    assert ("ld.global.v4" in compiled.asm["ptx"]) == (name != "patch")
    (cubin := tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    assert stack == 0 and 2 * registers * 32 * warps <= 1 << 16  # two programs fit on a multiprocessor


def test_they_pass_the_gpu_tests_cases_under_the_interpreter():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("interpreted.py"),
    ]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout

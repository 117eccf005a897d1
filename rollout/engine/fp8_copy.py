"""For `quantization: fp8`, writes version 0 in FP8 on an engine's node. vLLM then loads it like a published one."""

from __future__ import annotations

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

from rollout.errors import ConfigError, RolloutError
from rollout.models import checkpoint
from rollout.models.fp8 import DTYPE, Fp8
from rollout.models.headers import read_layout, read_mtp_layout

_SPLIT_BY_COLUMN = re.compile(r"[^\d]\.(o|out|down)_proj\.weight$")
"""Not a routed expert's, whose blocks vLLM can split."""


def make(folder: Path, copy: Path, tensor_parallel: int = 1) -> Path:
    """It runs in a process of its own, since one that has used torch's threads cannot safely fork an engine core."""
    done = subprocess.run(
        [sys.executable, "-m", __name__, folder, copy, str(tensor_parallel)],
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        cause = (done.stderr.strip() or f"it exited with code {done.returncode}").splitlines()[-1]
        raise ConfigError(f"cannot quantise {folder}: {cause}")
    return copy


def write(folder: Path, copy: Path, scheme: Fp8, tensor_parallel: int = 1) -> None:
    from rollout.sources.quantised import read_quantised
    from rollout.sources.snapshot import write_snapshot

    # What stays unquantised keeps its stored dtype, so that the copy suits an engine of any dtype.
    layout, head = read_layout(str(folder), None), read_mtp_layout(str(folder), None)
    layout = dataclasses.replace(layout, tensors=layout.tensors + (head.tensors if head else ()))
    quantised = layout.quantised(scheme)
    if not quantised.quantised_names:
        raise ConfigError(
            "none of its layers has projections that blocks of {} by {} fill".format(*scheme.block)
        )
    for name, shape, dtype in quantised.tensors:
        if (
            dtype == DTYPE
            and _SPLIT_BY_COLUMN.search(name)
            and (blocks := shape[-1] // scheme.block[1]) % tensor_parallel
        ):
            raise ConfigError(
                f"tensor_parallel must divide the {blocks} blocks across {name}, and is {tensor_parallel}"
            )
    assert quantised.config is not None
    files = checkpoint.small_files(folder) | {"config.json": quantised.config.encode()}
    write_snapshot(copy, read_quantised(folder, quantised.tensors, scheme), quantised.tensors, files)


if __name__ == "__main__":
    try:
        write(Path(sys.argv[1]), Path(sys.argv[2]), Fp8(), int(sys.argv[3]))
    except RolloutError as error:
        sys.exit(str(error))

"""Compiling for H100s on a machine that has none. It needs the `h100` extra."""

import functools
import importlib.metadata
import math
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

# An H100 SXM with 80 GB, in the terms of XLA's GpuTargetConfigProto.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""


@functools.cache
def mesh(cards: int) -> jax.sharding.Mesh:
    """Up to eight devices that compile and cannot run, along the axis "cards"."""
    node = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x8")
    return jax.sharding.Mesh(np.array(node.devices[:cards]), ("cards",))


def compiled(
    train: Callable[..., Any], arguments: Any, cards: int = 1, split: bool = False, **options: Any
) -> Any:
    """`train(params, state, ...)` for abstract `arguments`, with the first two donated.

    With `split`, each matrix has its rows spread over the cards. All else is replicated.
    """

    def placed(x: Any) -> jax.ShapeDtypeStruct:
        is_split = split and x.ndim > 1 and x.shape[-2] % cards == 0
        spec = jax.P(*[None] * (x.ndim - 2), "cards") if is_split else jax.P()
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh(cards), spec))

    lowered = jax.jit(train, donate_argnums=(0, 1)).lower(*jax.tree.map(placed, arguments))
    # Autotuning would run the kernels.
    return lowered.compile({"xla_gpu_autotune_level": 0, **options})


def peak(program: Any) -> int:
    """The bytes that a compiled program needs on each card."""
    memory = program.memory_analysis()
    new = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + new


def instructions(train: Callable[..., Any], arguments: Any) -> float:
    """Machine instructions for each element of a lone weight, in the kernels that span it.

    The count is of the code, not of a run: it includes the rare paths of roots and quotients.
    """
    (size,) = (x.size for x in jax.tree.leaves(arguments[0]))
    total = 0
    with tempfile.TemporaryDirectory() as folder:
        compiled(train, arguments, xla_dump_to=folder, xla_dump_emitter_re="llvm|ptx")
        (thunks,) = Path(folder).glob("*.thunk_sequence.txt")
        launch = r"kernel=(\w+),.*blocks: \{(.*?)\}, threads/block: \{(.*?)\}"
        for name, *grid in re.findall(launch, thunks.read_text()):
            threads = math.prod(int(n) for axes in grid for n in axes.split(","))
            (ptx,) = (x for x in Path(folder).glob("*.ptx") if f".entry {name}(" in x.read_text())
            total += threads * len(machine_code(ptx))
    return total / size


def machine_code(ptx: Path) -> list[str]:
    """A kernel's instructions, less the padding."""
    binary = ptx.with_suffix(".cubin")
    subprocess.run([_tool("nvcc", "ptxas"), "-arch=sm_90a", ptx, "-o", binary], check=True)
    listing = subprocess.check_output([_tool("nvdisasm", "nvdisasm"), "-c", binary], text=True)
    return [x for x in re.findall(r"/\*\w{4,}\*/\s+(.*?) ?;", listing) if x != "NOP"]


def _tool(package: str, name: str) -> str:
    files = importlib.metadata.files(f"nvidia-cuda-{package}")
    return next(str(file.locate()) for file in files if file.name == name)

"""What the machine has, by the driver's account and by JAX's."""

import os
import re
import shutil
import subprocess
import sys

from rigs.crew import environment

_PROBE = """
import ctypes, jax
count, size = jax.device_count(), ctypes.c_size_t()
assert ctypes.CDLL("libcuda.so.1").cuDeviceTotalMem_v2(ctypes.byref(size), 0) == 0
print(count, size.value)
"""


def probe():
    """How many GPUs JAX can use, and the GiB of each."""
    settings = environment(JAX_PLATFORMS="cuda", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    done = subprocess.run(
        [sys.executable, "-c", _PROBE], env=settings, capture_output=True, text=True
    )
    if done.returncode == 0:
        count, size = map(int, done.stdout.split())
        return count, size / 2**30
    if (names := gpu_names()) and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        raise RuntimeError(
            f"nvidia-smi lists {names[0]}, but JAX cannot use it. To test without it, set "
            f"CUDA_VISIBLE_DEVICES to the empty string. JAX said:\n{done.stderr[-4000:]}"
        )
    return 0, 0


def gpu_names():
    return _nvidia_smi("--query-gpu=name", "--format=csv,noheader").splitlines()


def summary(rig_names, gpus):
    """Says in a line what the rigs on which tests have passed were made of."""
    on_cpus = {name for name in rig_names if name.startswith(("cpu", "hosts"))}
    parts = [f"CPU devices, with {_transports(on_cpus)}"] if on_cpus else []
    if on_gpus := set(rig_names) - on_cpus:
        matrix = _nvidia_smi("topo", "-m").partition("Legend")[0] if gpus > 1 else ""
        rows = [line.split() for line in matrix.splitlines() if re.match(r"GPU\d", line)]
        links = sorted({link for row in rows for link in row[1 : 1 + len(rows)]} - {"X"})
        joined = f"links {', '.join(links) or 'unknown'}" if gpus > 1 else "no link between GPUs"
        names = " and ".join(sorted(set(gpu_names())))
        parts.append(f"{gpus} x {names}, {joined}, with {_transports(on_gpus)}")
    return f"Exchanges were tested on: {'; '.join(parts if on_gpus else [*parts, 'no GPU'])}"


def _transports(rig_names):
    return ", ".join(sorted({name.removesuffix("-overlap").split("-")[-1] for name in rig_names}))


def _nvidia_smi(*arguments):
    """Its output, which is empty where there is no driver or no GPU."""
    if not shutil.which("nvidia-smi"):
        return ""
    done = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True)
    return done.stdout if done.returncode == 0 else ""

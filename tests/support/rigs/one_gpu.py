"""Runs a check in a process that has a GPU, with each kind of matmul kernels."""

import contextlib
import os

import jax
import pytest

from jax_moe_comm._base.constants import MatmulKernels

import rigs

KERNELS = [kernels.name.lower() for kernels in MatmulKernels]
with_all_kernels = pytest.mark.parametrize("kernels", KERNELS)


def _with_kernels(kernels, function, arguments):
    if os.environ.get("JAX_MOE_COMM_MATMUL") != kernels:
        os.environ["JAX_MOE_COMM_MATMUL"] = kernels
        jax.clear_caches()
    function(*arguments)


@contextlib.contextmanager
def gpu_process(*options, **settings):
    """Gives `run(kernels, function, *arguments)`. The options are those of a `Rig`."""
    # The oracles of many such processes run side by side, so BLAS must not take every core in each.
    settings["OPENBLAS_NUM_THREADS"] = "1"
    with contextlib.closing(rigs.Rig("gpus", "xla", *options, **settings)) as rig:
        yield lambda kernels, function, *arguments: rig.run(
            lambda _: _with_kernels(kernels, function, arguments), 1
        )
        rig.finish()

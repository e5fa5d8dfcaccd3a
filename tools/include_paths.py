"""Prints the compiler's options for the headers that come with Python and its packages."""

import importlib.resources
import sysconfig

import jax
import nanobind

nvshmem = importlib.resources.files("nvidia.nvshmem") / "include"
for path in (sysconfig.get_path("include"), jax.ffi.include_dir(), nanobind.include_dir(), nvshmem):
    print("-isystem", path)

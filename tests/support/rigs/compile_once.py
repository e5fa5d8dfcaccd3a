"""Lets one rank compile each program, while the others wait and then load it.

It does what JAX's compilation cache does, with a lock for each program. JAX's own would not help,
since all ranks miss at the same moment and only the first process ever writes to it.
"""

import fcntl
import pathlib

import jax
from jax._src import cache_key, compiler


def install(directory):
    compile_here = compiler.compile_or_get_cached

    def compile_or_load(*arguments):
        # Before jax 0.12 the third argument is the devices again, as the key needs them there.
        backend, module, *array, options, callbacks, devices, _ = arguments
        if callbacks or jax.config.jax_compilation_cache_dir:
            return compile_here(*arguments)
        key = cache_key.get(module, *(array or [devices]), options, backend)
        path = pathlib.Path(directory, key.rpartition("-")[2])
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                executable = compile_here(*arguments)
                # Renaming leaves no half of a file behind if the process is killed.
                path.with_suffix(".part").write_bytes(backend.serialize_executable(executable))
                path.with_suffix(".part").rename(path)
                return executable
        return backend.deserialize_executable(path.read_bytes(), devices, options)

    compiler.compile_or_get_cached = compile_or_load

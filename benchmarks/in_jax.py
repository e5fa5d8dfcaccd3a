"""Times round trips as a JAX program makes them: on all GPUs of the host, or 8 ranks on its one."""

import contextlib
import ctypes
import functools
import pathlib
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_moe_comm as moe

import plain_jax
import rigs
from cases import by_rank

Array = jax.Array
Layer = Callable[[Array, Array, Array], Array]
Record = dict[str, Any]

TOKENS = (1, 128, 4096)
PASSES = ("forward", "both")


def library(shape: tuple[int, int, int], empty_call: pathlib.Path) -> Iterator[Record]:
    kind, memory = ("threads", "0.09") if rigs.gpu_count() == 1 else ("gpus", "0.8")
    with _rig(kind, "auto", memory) as rig:
        job = functools.partial(_time_library, shape=shape, empty_call=empty_call)
        for size in (_ranks(), 1):
            gpus = min(size, rigs.gpu_count())
            yield from ({"gpus": gpus} | record for record in rig.run_each(job, size)[0])


def baselines(shape: tuple[int, int, int]) -> Iterator[Record]:
    """The same work in plain JAX. On one GPU, `vmap` simulates the ranks."""
    with _rig("gpus", "xla", "0.8") as rig:
        job = functools.partial(_time_plain_jax, shape=shape, ranks=_ranks())
        gpus = rigs.gpu_count()
        yield from ({"gpus": gpus} | record for record in rig.run_each(job, gpus)[0])


def _ranks() -> int:
    return 8 if rigs.gpu_count() == 1 else rigs.gpu_count()


def _rig(kind: str, transport: str, memory: str) -> "contextlib.closing[Any]":
    settings = {"PYTHONPATH": str(pathlib.Path(__file__).parent), "XLA_FLAGS": ""}
    return contextlib.closing(
        rigs.Rig(kind, transport, XLA_PYTHON_CLIENT_MEM_FRACTION=memory, **settings)
    )


def _time_library(
    world: Any, shape: tuple[int, int, int], empty_call: pathlib.Path
) -> list[Record]:
    mesh = world.mesh()
    ep = world.group(mesh, transport="auto")

    def per_rank(x: Array, ids: Array, weights: Array) -> Array:
        layout = moe.PerRank(zero_padding=False)
        return ep.combine(*ep.dispatch(x, ids, num_experts=shape[1], layout=layout))

    def default(x: Array, ids: Array, weights: Array) -> Array:
        """Room for the worst routing, with zeros in the rows that go unused."""
        return ep.combine(*ep.dispatch(x, ids, num_experts=shape[1]), weights)

    def ragged(x: Array, ids: Array, weights: Array) -> Array:
        """The capacity of the plain baselines, with zero padding."""
        capacity = min(ep.size * ids.size, int(plain_jax.CAPACITY_FACTOR * ids.size) + 16)
        layout = moe.Ragged(capacity)
        return ep.combine(*ep.dispatch(x, ids, num_experts=shape[1], layout=layout), weights)

    def two_empty_calls(x: Array, ids: Array, weights: Array) -> Array:
        call = jax.ffi.ffi_call(_registered(empty_call), x, input_output_aliases={0: 0})
        return call(call(x))

    cases = [(f, tokens, "forward") for f in (per_rank, default, ragged) for tokens in TOKENS]
    cases += [(ragged, tokens, "both") for tokens in TOKENS]
    if ep.size == 1:  # It shows what a call costs in a context that no other rank uses.
        cases = cases[:1]
    records = []
    for layer, tokens, passes in [*cases, (two_empty_calls, 1, "forward")]:
        arguments = world.put(mesh, _draw(ep.size, tokens, shape))
        # Each program outlasts the host's work to launch the next.
        trips = 400 if layer is two_empty_calls else {1: 100, 128: 50, 4096: 4}[tokens]
        program = by_rank(_repeated(layer, passes, trips), mesh, check_vma=False)
        compiled = jax.jit(program).lower(*arguments).compile()
        records.append(_timed(layer, tokens, passes, trips, compiled, arguments))
        ep.check()
        if layer is per_rank:
            one_trip = jax.jit(by_rank(_repeated(layer, passes, 1), mesh, check_vma=False))
            result = world.call(ep, one_trip, *arguments)[0]
            _check_per_rank(result, arguments, passes, experts_per_rank=-(-shape[1] // ep.size))
    return records


def _time_plain_jax(world: Any, shape: tuple[int, int, int], ranks: int) -> list[Record]:
    mesh, records = world.mesh(), []
    is_shared = mesh.size == 1
    layers = [plain_jax.padded_all_to_all, plain_jax.gather_and_scatter]
    for layer in layers + [plain_jax.ragged_all_to_all] * (not is_shared):
        for tokens in TOKENS:
            arguments = world.put(mesh, _draw(ranks, tokens, shape))
            for passes in PASSES:
                trips = 1 if tokens > 256 else 4
                own = _repeated(functools.partial(_routing_anew, layer, shape[1]), passes, trips)
                program = jax.vmap(own, axis_name="ep") if is_shared else by_rank(own, mesh)
                compiled = jax.jit(program).lower(*arguments).compile()
                records.append(_timed(layer, tokens, passes, trips, compiled, arguments))
    return records


def _routing_anew(layer: Any, experts: int, x: Array, ids: Array, weights: Array) -> Array:
    """Otherwise XLA would sort the ids once for all trips."""
    return layer(*lax.optimization_barrier((x, ids, weights)), experts)


@functools.cache
def _registered(library: pathlib.Path) -> str:
    handler = jax.ffi.pycapsule(ctypes.CDLL(str(library)).empty_call)
    jax.ffi.register_ffi_target("empty_call", handler, platform="CUDA")
    return "empty_call"


@functools.cache
def _draw(ranks: int, tokens: int, shape: tuple[int, int, int]) -> tuple[np.ndarray, ...]:
    """The weights add up to 1, so a weighted round trip returns its tokens."""
    (hidden, experts, top_k), rng = shape, np.random.default_rng(0)
    ids = np.argsort(rng.random((ranks, tokens, experts), np.float32))[..., :top_k].astype(np.int32)
    values = rng.uniform(1, 2, (ranks * tokens + hidden,)).astype(jnp.bfloat16)
    x = np.lib.stride_tricks.sliding_window_view(values, hidden)[1:].reshape(ranks, tokens, hidden)
    return x, ids, np.full(ids.shape, 1 / top_k, np.float32)


def _repeated(layer: Layer, passes: str, trips: int) -> Callable[..., Any]:
    """Each trip takes the result of the one before, so none can overlap or be left out."""

    def program(x: Array, ids: Array, weights: Array) -> tuple[Array, ...]:
        @jax.jit
        def trip(x: Array, ids: Array, weights: Array) -> tuple[Array, ...]:
            if passes == "forward":
                return (layer(x, ids, weights),)
            out, pull_back = jax.vjp(lambda x, weights: layer(x, ids, weights), x, weights)
            return pull_back(out)

        kept = []
        for _ in range(trips):
            x, *d_weights = trip(x, ids, weights)
            kept += d_weights
        # Many results would make the host the limit. Ours come from the same call as `x` anyway.
        return x, *kept[-4:]

    return program


def _check_per_rank(result: Array, arguments: Any, passes: str, experts_per_rank: int) -> None:
    """PerRank has no weights, so each pass multiplies a token by the number of ranks it goes to."""
    got, sent, ids = (np.asarray(a.addressable_data(0))[0] for a in (result, *arguments[:2]))
    ranks = np.sort(ids // experts_per_rank)
    copies = 1 + (ranks[:, 1:] != ranks[:, :-1]).sum(1, keepdims=True)
    expected = sent.astype(np.float32) * copies ** (1 if passes == "forward" else 2)
    if not (abs(got.astype(np.float32) / expected - 1) < 0.02).all():
        raise RuntimeError("per_rank returned wrong tokens")


def _timed(
    layer: Any, tokens: int, passes: str, trips: int, compiled: Any, arguments: Any
) -> Record:
    def elapsed_us(runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            results = None  # With the same addresses in every run, XLA need not update its graph.
            results = compiled(*arguments)
        jax.block_until_ready(results)
        return (time.perf_counter() - start) * 1e6

    elapsed_us(4)  # XLA records its graphs in the first runs.
    # Starting and awaiting a series of runs costs the same whatever its length.
    few, many = (1, 5) if tokens > 256 else (4, 24)
    short, long = np.median([(elapsed_us(few), elapsed_us(many)) for _ in range(3)], axis=0)
    run_us = float(long - short) / (many - few)
    result = compiled(*arguments)[0]
    got, sent = (np.asarray(array.addressable_data(0)) for array in (result, arguments[0]))
    ratios = got[:, -16:].astype(np.float32) / sent[:, -16:].astype(np.float32)
    # Many unweighted trips overflow, so _check_per_rank looks at a single one.
    if layer.__name__ != "per_rank" and not (abs(ratios - 1) < 0.25).all():
        raise RuntimeError(f"{layer.__name__} returned wrong tokens")
    memory = compiled.memory_analysis()
    return {
        "way": layer.__name__,
        "ranks": len(result),
        "tokens": tokens,
        "passes": passes,
        "us": round(run_us / trips, 1),
        "start_us": round(short - few * run_us),
        "mib": round(
            (memory.temp_size_in_bytes + memory.output_size_in_bytes) / len(got) / 2**20, 1
        ),
        "xla_kernels": len(re.findall(r" (?:fusion|copy)\(", compiled.as_text())) / trips,
    }

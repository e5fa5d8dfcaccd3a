"""Measures how much of the exchanges `Group(overlap=True)` hides, with a JSON line for each case.

`matmul`: a round trip beside independent matmuls of each kind that take about twice as long.
`small`: what leaving command buffers costs a round trip of a few tokens.

There is a rank on each GPU of the host. On a single GPU the rank sends to itself, and fewer SMs
stand in for a slower link.
"""

import argparse
import concurrent.futures
import functools
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe

Array = jax.Array
Figures = dict[str, Any]
Case = Callable[[], Figures]

TOKENS, TOP_K, HIDDEN, LOCAL_EXPERTS = 4096, 8, 7168, 32
SMALL_TOKENS, TRIPS_A_PROGRAM = 8, 20
# The independent matmuls multiply this many rows in all by a square matrix, at 16 SMs.
MATMUL_ROWS = 20480
# Without autotuning, which is slow, only cuBLAS is fair to the dense matmuls.
CUBLAS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
# XLA's own matmul has a block for each tile. The others keep a block on each SM that they use.
TRITON = {
    "xla_gpu_cublas_fallback": False,
    "xla_gpu_override_gemm_autotuner": "block_m: 128 block_n: 256 block_k: 64 num_stages: 3 "
    "num_warps: 8 num_ctas: 1",
}
MATMULS = {"grouped_matmul": CUBLAS, "triton": TRITON, "cublas": CUBLAS}


class Bench:
    """Its methods start to compile a case's programs, and return the function that times them."""

    def __init__(self, mesh: Mesh, pool: concurrent.futures.Executor) -> None:
        self.mesh, self._pool = mesh, pool
        self._experts = LOCAL_EXPERTS * mesh.size
        self._per_rank = functools.partial(
            jax.shard_map, mesh=mesh, in_specs=P("ep"), out_specs=P("ep"), check_vma=False
        )
        self._arrays: dict[Any, Array] = {}
        self._programs: dict[Any, Any] = {}
        self._groups: list[moe.Group] = []

    def matmul(self, sms: int, kind: str) -> Case:
        """XLA puts a kernel beside one call at most, so two matmuls share the work."""
        rows = MATMUL_ROWS * 16 // sms // 2 // 256 * 256
        lhs = [self._normal((rows, HIDDEN), seed) for seed in range(2)]
        arguments = self._tokens(TOKENS), lhs, self._normal((HIDDEN, HIDDEN))

        def multiply(lhs: Array, rhs: Array, overlap: bool) -> Array:
            if kind == "grouped_matmul":
                return moe.grouped_matmul(
                    lhs, rhs[None], jnp.array([rows]), shared_sms=overlap * sms
                )
            return lhs @ rhs

        def program(overlap: bool, exchanges: bool, multiplies: bool) -> Any:
            ep = self._group(sms, overlap)

            def run(tokens: Any, lhs: list[Array], rhs: Array) -> Any:
                trip = self._round_trip(ep, *tokens) if exchanges else ()
                return trip, [multiply(each, rhs, overlap) for each in lhs if multiplies]

            key = sms, multiplies and kind, overlap, exchanges
            return self._compile(key, self._per_rank(run), *arguments, options=MATMULS[kind])

        programs = {
            "round_trip_ms": program(False, True, False),
            "matmuls_ms": program(False, False, True),
            "serial_ms": program(False, True, True),
            "overlapped_ms": program(True, True, True),
        }

        def measure() -> Figures:
            ms = milliseconds(programs, arguments)
            hidden = (ms["serial_ms"] - ms["overlapped_ms"]) / ms["round_trip_ms"]
            rate = 2 * TOKENS * TOP_K * HIDDEN * 2 / ms["round_trip_ms"] / 1e6
            figures = {"hidden_percent": round(100 * hidden), "gb_per_s": round(rate)}
            return {"sms": sms, "matmuls": kind} | ms | figures

        return measure

    def small(self) -> Case:
        def program(sms: int | None, overlap: bool) -> Any:
            ep = self._group(sms, overlap)

            def run(x: Array, ids: Array, weights: Array) -> Array:
                for _ in range(TRIPS_A_PROGRAM):
                    x = self._round_trip(ep, x, ids, weights)
                return x

            return self._compile(("small", sms, overlap), self._per_rank(run), *arguments)

        def measure() -> Figures:
            ms = milliseconds(programs, arguments, runs=20)
            us = {name: round(1e3 * value / TRIPS_A_PROGRAM, 1) for name, value in ms.items()}
            return {"tokens": SMALL_TOKENS} | us

        arguments = self._tokens(SMALL_TOKENS)
        programs = {
            "plain_us": program(None, False),
            "plain_on_16_sms_us": program(16, False),
            "overlap_us": program(16, True),
        }
        return measure

    def wait_until_compiled(self) -> None:
        concurrent.futures.wait(self._programs.values())

    def check(self) -> None:
        for ep in self._groups:
            ep.check()

    def _round_trip(self, ep: moe.Group, x: Array, ids: Array, weights: Array) -> Array:
        layout = moe.Ragged(capacity_factor=1.25, zero_padding=False)
        return ep.combine(*ep.dispatch(x, ids, num_experts=self._experts, layout=layout), weights)

    def _group(self, sms: int | None, overlap: bool) -> moe.Group:
        options: Any = {"transport": "direct", "num_sms": sms, "overlap": overlap}
        self._groups.append(moe.Group(self.mesh, "ep", **options))
        return self._groups[-1]

    def _compile(self, key: Any, function: Any, *arguments: Any, options: Any = CUBLAS) -> Any:
        if key not in self._programs:
            lowered = jax.jit(function).lower(*arguments)
            self._programs[key] = self._pool.submit(lowered.compile, options)
        return self._programs[key]

    def _tokens(self, tokens: int) -> tuple[Array, Array, Array]:
        scores = np.random.default_rng(0).random((self.mesh.size * tokens, self._experts))
        ids = np.argsort(scores)[:, :TOP_K].astype(np.int32)
        routing = ids, np.full(ids.shape, 1 / TOP_K, np.float32)
        return self._normal((tokens, HIDDEN)), *self._put(routing)

    def _put(self, tree: Any) -> Any:
        return jax.device_put(tree, NamedSharding(self.mesh, P("ep")))

    def _normal(self, shape: tuple[int, ...], seed: int = 0) -> Array:
        """`shape` is a rank's part. Random values matter, since they set the GPU's power draw."""
        if (key := (shape, seed)) not in self._arrays:
            whole = self.mesh.size * shape[0], *shape[1:]
            self._arrays[key] = jax.jit(
                lambda: jax.random.normal(jax.random.key(seed), whole, jnp.bfloat16),
                out_shardings=NamedSharding(self.mesh, P("ep")),
            )()
        return self._arrays[key]


def milliseconds(programs: dict[str, Any], arguments: Any, runs: int = 6) -> Figures:
    """The programs take turns, so that they meet the same clock speeds."""

    def elapsed(program: Any, runs: int) -> float:
        results = program(*arguments)
        jax.block_until_ready(results)
        start = time.perf_counter()
        for _ in range(runs):
            results = None  # With the same addresses in every run, XLA need not update its graph.
            results = program(*arguments)
        jax.block_until_ready(results)
        return (time.perf_counter() - start) / runs

    rounds = [[elapsed(job.result(), runs) for job in programs.values()] for _ in range(4)]
    medians = map(statistics.median, zip(*rounds[1:], strict=True))
    return {name: round(1e3 * value, 3) for name, value in zip(programs, medians, strict=True)}


def main() -> None:
    parts = ["matmul", "small"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--sms", nargs="+", type=int, default=[16, 10])
    options = parser.parse_args()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        bench = Bench(Mesh(np.array(jax.devices()), ("ep",)), pool)
        arguments = {
            "matmul": [(sms, kind) for sms in options.sms for kind in MATMULS],
            "small": [()],
        }
        cases = [(p, getattr(bench, p)(*each)) for p in options.parts for each in arguments[p]]
    for part, measure in cases:
        figures = measure()
        bench.check()
        print(json.dumps({"part": part} | figures), flush=True)


if __name__ == "__main__":
    main()

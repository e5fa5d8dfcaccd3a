"""Measures how much of the exchanges `Group(overlap=True)` hides, with a JSON line for each case.

`matmul`: a round trip beside independent matmuls of each kind that take about twice as long.
`layer`: the layer at DeepSeek-V3's shape, forwards and backwards in bfloat16.
`small`: what leaving command buffers costs a round trip of a few tokens.

There is a rank on each GPU of the host. On a single GPU the rank sends to itself, and fewer SMs
stand in for a slower link.
"""

import argparse
import concurrent.futures
import functools
import json
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe
from jax_moe_comm.nnx import MoE

Array = jax.Array
Figures = dict[str, Any]
Case = Callable[[], Figures]
Kernels = list[tuple[str, float, float]]  # A name, a start and an end, in ms.

TOKENS, TOP_K, HIDDEN, INTERMEDIATE, LOCAL_EXPERTS = 4096, 8, 7168, 2048, 32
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
EXCHANGES = ("dispatch", "combine", "scale", "lend")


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
        self.profiles: dict[str, Kernels] = {}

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

    def layer(self, sms: int, chunks: int) -> Case:
        shapes = {"gate": (HIDDEN, INTERMEDIATE), "up": (HIDDEN, INTERMEDIATE)}
        shapes["down"] = INTERMEDIATE, HIDDEN
        weights = {
            name: self._normal((LOCAL_EXPERTS, *shape), seed, shape[0] ** -0.5)
            for seed, (name, shape) in enumerate(shapes.items())
        }
        weights["router"] = self._normal((HIDDEN, self._experts), 0, HIDDEN**-0.5, P())
        arguments = weights, self._normal((TOKENS, HIDDEN))

        def program(sms: int | None, overlap: bool, chunks: int) -> Any:
            ep = self._group(sms, overlap)
            options: Any = {"num_experts": self._experts, "top_k": TOP_K, "chunks": chunks}
            abstract = nnx.eval_shape(
                lambda: MoE(ep, HIDDEN, INTERMEDIATE, rngs=nnx.Rngs(0), **options)
            )

            def call(weights: dict[str, Array], x: Array) -> Array:
                layer = nnx.clone(abstract)
                nnx.update(layer, weights)
                return layer(x)[0]

            def run(weights: dict[str, Array], x: Array) -> Any:
                y, pull_back = jax.vjp(call, weights, x)
                # As in training, no chunk's backward pass may start before all of `y` is there.
                return pull_back(jax.lax.optimization_barrier(y))

            return self._compile(("layer", sms, overlap, chunks), run, *arguments)

        programs = {
            "serial_ms": program(sms, False, 1),
            "overlapped_ms": program(sms, True, chunks),
            "serial_on_all_sms_ms": program(None, False, 1),
        }

        def measure() -> Figures:
            ms = milliseconds(programs, arguments, runs=3)
            kernels = profile(programs["overlapped_ms"], arguments)
            self.profiles[f"{sms} SMs, {chunks} chunks"] = kernels
            return {"sms": sms, "chunks": chunks} | ms | hidden_exchanges(kernels)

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

    def _normal(
        self, shape: tuple[int, ...], seed: int = 0, scale: float = 1, spec: P | None = None
    ) -> Array:
        """`shape` is a rank's part. Random values matter, since they set the GPU's power draw."""
        if (key := (shape, seed)) not in self._arrays:
            whole = shape if spec is not None else (self.mesh.size * shape[0], *shape[1:])
            self._arrays[key] = jax.jit(
                lambda: scale * jax.random.normal(jax.random.key(seed), whole, jnp.bfloat16),
                out_shardings=NamedSharding(self.mesh, P("ep") if spec is None else spec),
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


def profile(program: Any, arguments: Any) -> Kernels:
    """The kernels of one run on the first GPU."""
    with tempfile.TemporaryDirectory() as folder:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = options.host_tracer_level = 0
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(program.result()(*arguments))
        (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
        data = jax.profiler.ProfileData.from_file(str(path))
    plane = next(plane for plane in data.planes if plane.name == "/device:GPU:0")
    events = [event for line in plane.lines if "Stream" in line.name for event in line.events]
    first = min(event.start_ns for event in events)
    return [
        (event.name, (event.start_ns - first) / 1e6, (event.end_ns - first) / 1e6)
        for event in sorted(events, key=lambda event: event.start_ns)
    ]


def is_exchange(name: str) -> bool:
    return "moe::" in name and any(call in name.lower() for call in EXCHANGES)


def hidden_exchanges(kernels: Kernels) -> Figures:
    """The share of the exchanges' time in which another kernel runs.

    It is taken within one profile, because a single run's speed varies too much to compare two.
    """
    exchanges = [(start, end) for name, start, end in kernels if is_exchange(name)]
    others = [(start, end) for name, start, end in kernels if not is_exchange(name)]
    total = sum(end - start for start, end in exchanges)
    hidden = sum(max(min(end, b) - max(start, a), 0) for start, end in exchanges for a, b in others)
    return {"exchanges_ms": round(total, 2), "hidden_percent": round(100 * hidden / total)}


def draw(profiles: dict[str, Kernels], path: pathlib.Path) -> None:
    """A timeline for each profile, with the exchanges in a row of their own."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    colors = {"exchanges": "tab:orange", "grouped matmuls": "tab:blue", "other kernels": "silver"}
    figure = Figure(figsize=(10, 0.8 + 1.1 * len(profiles)), layout="constrained")
    rows = figure.subplots(len(profiles), sharex=True, squeeze=False)[:, 0]
    for axes, (title, kernels) in zip(rows, profiles.items(), strict=True):
        for name, start, end in kernels:
            kind = "grouped matmuls" if "grouped_matmul" in name else "other kernels"
            color = colors["exchanges" if is_exchange(name) else kind]
            style = {"left": start, "color": color, "edgecolor": "white", "linewidth": 0.4}
            axes.barh(0 if is_exchange(name) else 1, end - start, **style)
        axes.set_title(title, loc="left", fontsize="medium")
        axes.set_yticks([])
    rows[-1].set_xlabel("ms")
    keys = [Patch(color=color, label=label) for label, color in colors.items()]
    figure.legend(handles=keys, loc="outside upper right", ncols=len(keys), frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parts = ["matmul", "layer", "small"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--sms", nargs="+", type=int, default=[16, 10])
    parser.add_argument("--chunks", nargs="+", type=int, default=[1, 2, 4])
    parser.add_argument("--timeline", type=pathlib.Path, help="a picture of the layer's profiles")
    options = parser.parse_args()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        bench = Bench(Mesh(np.array(jax.devices()), ("ep",)), pool)
        arguments = {
            "matmul": [(sms, kind) for sms in options.sms for kind in MATMULS],
            "layer": [(sms, chunks) for sms in options.sms for chunks in options.chunks],
            "small": [()],
        }
        cases = [(p, getattr(bench, p)(*each)) for p in options.parts for each in arguments[p]]
    for part, measure in cases:
        figures = measure()
        bench.check()
        print(json.dumps({"part": part} | figures), flush=True)
    if options.timeline and bench.profiles:
        draw(bench.profiles, options.timeline)


if __name__ == "__main__":
    main()

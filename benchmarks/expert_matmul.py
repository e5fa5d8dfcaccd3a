"""Times one rank's SwiGLU experts on one GPU, and prints a JSON line for each way to multiply.

TFLOP/s count only real rows, so a layout's padding shows as a lower figure.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import json
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Array = jax.Array
Matmul = Callable[[Array, Array, Array], Array]

UNEVENNESS = 0.2  # Groups are up to this much larger or smaller than their mean.
SECONDS_PER_TIMING, MOST_CALLS = 0.15, 100


@dataclasses.dataclass(frozen=True)
class Shape:
    hidden: int
    intermediate: int
    local_experts: int
    rows: int = 32768


SHAPES = {
    "qwen3-30b-a3b": Shape(2048, 768, 16),
    "deepseek-v3": Shape(7168, 2048, 32),
}


def batched(rows: Array, weights: Array, group_sizes: Array) -> Array:
    return rows @ weights


def tokamax_ragged_dot(rows: Array, weights: Array, group_sizes: Array) -> Array:
    import tokamax

    # Left to choose, it would fall back to XLA where its kernel does not fit.
    return tokamax.ragged_dot(rows, weights, group_sizes, implementation="mosaic")


def pallas_ragged_dot(rows: Array, weights: Array, group_sizes: Array) -> Array:
    from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu

    tiles = {"block_m": 128, "block_n": 128, "block_k": 64, "grid_block_n": 2}
    return ragged_dot_mgpu.ragged_dot(
        rows, weights, group_sizes=group_sizes, max_concurrent_steps=4, **tiles
    )


@dataclasses.dataclass(frozen=True)
class Candidate:
    matmul: Matmul
    capacity_factor: float | None = None  # Of the PerExpert layout. None means Ragged.
    has_gradient: bool = True


CANDIDATES = {
    "batched-1.25": Candidate(batched, 1.25),
    "batched-2": Candidate(batched, 2.0),
    "ragged_dot_mgpu": Candidate(pallas_ragged_dot, has_gradient=False),
    "tokamax": Candidate(tokamax_ragged_dot),
    # Last, because it needs by far the most time and memory.
    "lax.ragged_dot": Candidate(jax.lax.ragged_dot),
}


def forward(matmul: Matmul, rows: Array, weights: list[Array], sizes: Array) -> Array:
    gate, up, down = weights
    return matmul(jax.nn.silu(matmul(rows, gate, sizes)) * matmul(rows, up, sizes), down, sizes)


def forward_backward(matmul: Matmul, rows: Array, weights: list[Array], sizes: Array) -> Any:
    out, pull_back = jax.vjp(functools.partial(forward, matmul, sizes=sizes), rows, weights)
    return out, pull_back(out)


def draw_group_sizes(shape: Shape) -> np.ndarray:
    shares = np.linspace(1 - UNEVENNESS, 1 + UNEVENNESS, shape.local_experts)
    ends = np.round(
        np.random.default_rng(0).permutation(shares).cumsum() * shape.rows / len(shares)
    )
    return np.diff(ends, prepend=0).astype(np.int32)


@functools.partial(jax.jit, static_argnums=0)
def draw_operands(shape: Shape) -> tuple[Array, list[Array]]:
    """Random values, because a GPU multiplies zeros faster."""

    def draw(seed: int, *dimensions: int) -> Array:
        return jax.random.normal(jax.random.key(seed), dimensions, jnp.bfloat16)

    hidden, intermediate, experts = shape.hidden, shape.intermediate, shape.local_experts
    gate, up = (draw(seed, experts, hidden, intermediate) / hidden**0.5 for seed in (1, 2))
    down = draw(3, experts, intermediate, hidden) / intermediate**0.5
    return draw(0, shape.rows, hidden), [gate, up, down]


def per_expert(rows: Array, sizes: np.ndarray, capacity_factor: float) -> Array:
    """The same rows as `[experts, capacity, hidden]`, padded with zeros."""
    slots = np.arange(math.ceil(capacity_factor * len(rows) / len(sizes)))
    assert sizes.max() <= len(slots), "dropped rows would be counted as work"
    starts = sizes.cumsum() - sizes
    indices = np.where(slots < sizes[:, None], starts[:, None] + slots, len(rows))
    return jnp.take(rows, indices, axis=0, mode="fill", fill_value=0)


def seconds_per_call(program: Callable[..., Any], *arguments: Any) -> float:
    def mean_of(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            program(*arguments)
        jax.block_until_ready(program(*arguments))
        return (time.perf_counter() - start) / calls

    mean_of(1)  # Warms up.
    once = mean_of(1)
    calls = min(int(SECONDS_PER_TIMING / once), MOST_CALLS)
    return mean_of(calls) if calls > 1 else once


def measure(
    candidate: Candidate, shape: Shape, rows: Array, weights: list[Array]
) -> dict[str, Any]:
    sizes = draw_group_sizes(shape)
    flops = 3 * 2 * shape.rows * shape.hidden * shape.intermediate
    passes = [(forward, flops), (forward_backward, 3 * flops)][: 1 + candidate.has_gradient]
    figures: dict[str, Any] = {}
    try:
        if candidate.capacity_factor is not None:
            rows = per_expert(rows, sizes, candidate.capacity_factor)
        arguments = rows, weights, jax.device_put(sizes)
        # Compiling takes most of the time. It ends before timing starts, since it tunes on the GPU.
        with concurrent.futures.ThreadPoolExecutor() as pool:
            jitted = (jax.jit(functools.partial(run, candidate.matmul)) for run, _ in passes)
            programs = [pool.submit(function.lower(*arguments).compile) for function in jitted]
        for (function, work), program in zip(passes, programs, strict=True):
            seconds = seconds_per_call(program.result(), *arguments)
            figures[f"{function.__name__}_ms"] = round(seconds * 1e3, 3)
            figures[f"{function.__name__}_tflops"] = round(work / seconds / 1e12, 1)
    except Exception as error:
        figures["error"] = f"{type(error).__name__}: {error}"[:400]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--candidates", nargs="+", choices=CANDIDATES, default=list(CANDIDATES))
    options = parser.parse_args()
    device = jax.devices("gpu")[0].device_kind
    operands = {name: draw_operands(SHAPES[name]) for name in options.shapes}
    for candidate in options.candidates:
        for name in options.shapes:
            line = {"device": device, "candidate": candidate, "shape": name}
            line |= dataclasses.asdict(SHAPES[name])
            line |= measure(CANDIDATES[candidate], SHAPES[name], *operands[name])
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()

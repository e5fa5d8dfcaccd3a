"""Times `grouped_matmul` on one GPU, and prints a JSON line for each case.

Training: one rank's gate, up and down matmuls, forwards and backwards, beside PyTorch's
`_grouped_mm` on the same arrays. Decoding: how fast the non-empty groups' weights are read.
Edges: one matmul with an odd width, a buffer that is mostly unused, an adapter's rank or float32.
"""

import argparse
import dataclasses
import functools
import json
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_moe_comm as moe

Array = jax.Array
Figures = dict[str, Any]

TRAINING_TOKENS = 4096
DECODING_ROWS = 8, 32, 128, 512
SECONDS_PER_TIMING, TIMINGS = 0.1, 3
# Decoding passes through so many layers, so that no weights are still in L2 when they are read.
DECODING_LAYERS = 8
DECODING_PASSES = 4  # A long program hides the host's time to start it.


@dataclasses.dataclass(frozen=True)
class Shape:
    hidden: int
    intermediate: int
    experts: int
    top_k: int

    @property
    def training_rows(self) -> int:
        return TRAINING_TOKENS * self.top_k


# One of 8 ranks' share of each model.
SHAPES = {
    "qwen3-30b-a3b": Shape(2048, 768, 16, 8),
    "deepseek-v3": Shape(7168, 2048, 32, 8),
    "qwen3-next": Shape(2048, 512, 64, 10),
    "gpt-oss-120b": Shape(2880, 2880, 16, 4),
}


def expert_shares(routing: str | None, experts: int) -> dict[str, np.ndarray]:
    """Even shares, and for each routing those of its first experts in their most uneven layer."""
    shares = {"even": np.full(experts, 1 / experts)}
    for name, ids in (np.load(routing) if routing else {}).items():
        loads = [np.bincount(layer.ravel(), minlength=experts)[:experts] for layer in ids]
        shares[name] = max((load / load.sum() for load in loads), key=np.max)
    return shares


def training_sizes(shares: np.ndarray, rows: int) -> np.ndarray:
    return np.diff(np.round(shares.cumsum() * rows), prepend=0).astype(np.int32)


@functools.partial(jax.jit, static_argnums=1)
def draw(seed: int, shape: tuple[int, ...]) -> Array:
    """Random values, because a GPU multiplies zeros faster. Weights keep the scale of rows."""
    values = jax.random.normal(jax.random.key(seed), (math.prod(shape),), jnp.bfloat16)
    return (values / shape[1] ** 0.5 if len(shape) == 3 else values).reshape(shape)


def draw_weights(seed: int, shape: Shape) -> tuple[Array, Array]:
    hidden, intermediate, experts, _ = dataclasses.astuple(shape)
    up = draw(2 * seed, (experts, hidden, intermediate))
    return up, draw(2 * seed + 1, (experts, intermediate, hidden))


def seconds_per_call(*programs: tuple[Callable[[], Any], Callable[[Any], Any]]) -> list[float]:
    """Takes pairs of a call and a wait for its result. They alternate, as clock rates drift."""

    def mean_of(calls: int, call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        wait(call())
        return (time.perf_counter() - start) / calls

    for program in programs:
        mean_of(4, *program)  # Warms up.
    runs = [(max(4, int(SECONDS_PER_TIMING / mean_of(2, *each))), *each) for each in programs]
    timings = [[mean_of(*run) for run in runs] for _ in range(TIMINGS)]
    return [statistics.median(times) for times in zip(*timings, strict=True)]


def in_jax(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    return functools.partial(function, *arguments), jax.block_until_ready


@jax.jit
def forward_backward(matmuls: list[tuple[Array, Array, Array]], sizes: Array) -> list[Array]:
    results = []
    for rows, weights, cotangent in matmuls:
        out, pull_back = jax.vjp(lambda x, w: moe.grouped_matmul(x, w, sizes), rows, weights)
        results += [out, *pull_back(cotangent)]
    return results


def draw_matmuls(shape: Shape) -> list[tuple[Array, Array, Array]]:
    """The rows, the weights and the cotangent of gate, up and down."""
    widths = shape.hidden, shape.intermediate
    wide, narrow = ([draw(seed, (shape.training_rows, n)) for seed in (4, 5, 6)] for n in widths)
    (gate, down), (up, _) = draw_weights(0, shape), draw_weights(1, shape)
    return [(wide[0], gate, narrow[0]), (wide[0], up, narrow[1]), (narrow[2], down, wide[1])]


def in_torch(matmuls: list[tuple[Array, Array, Array]], sizes: Any) -> tuple[Any, Any]:
    import torch

    tensors = jax.tree.map(torch.from_dlpack, jax.block_until_ready(matmuls))
    ends = torch.tensor(np.cumsum(np.asarray(sizes)), dtype=torch.int32, device="cuda")
    pairs = [pair for x, w, dy in tensors for pair in ((x, w), (dy, w.mT), (x.T, dy))]
    return (
        lambda: [torch._grouped_mm(*pair, offs=ends) for pair in pairs],
        lambda _: torch.cuda.synchronize(),
    )


def train(shape: Shape, routing: str | None) -> Iterator[Figures]:
    import torch

    matmuls = draw_matmuls(shape)
    teraflops = 9 * 2 * shape.training_rows * shape.hidden * shape.intermediate / 1e12

    for name, shares in expert_shares(routing, shape.experts).items():
        sizes = training_sizes(shares, shape.training_rows)
        ours = in_jax(forward_backward, matmuls, jnp.asarray(sizes))
        theirs = in_torch(matmuls, sizes)
        results = map(torch.from_dlpack, jax.block_until_ready(ours[0]()))
        pairs = zip(results, theirs[0](), strict=True)
        difference = max(float((a - b).abs().max() / b.abs().max()) for a, b in pairs)
        seconds, torch_seconds = seconds_per_call(ours, theirs)
        yield {
            "sizes": name,
            "largest_group": int(sizes.max()),
            "ms": round(seconds * 1e3, 3),
            "torch_ms": round(torch_seconds * 1e3, 3),
            "tflops": round(teraflops / seconds),
            "torch_tflops": round(teraflops / torch_seconds),
            "speedup": round(torch_seconds / seconds, 3),
            "difference": round(difference, 5),
        }


@jax.jit
def through_layers(rows: Array, layers: list[Array], sizes: Array) -> Array:
    chain = layers * DECODING_PASSES
    return functools.reduce(lambda x, w: moe.grouped_matmul(x, w, sizes), chain, rows)


def decode(shape: Shape, routing: str | None) -> Iterator[Figures]:
    """Each matmul takes the result of the one before, so the times include the gaps between."""
    large = jnp.zeros(2**30, jnp.bfloat16)
    layers = [weights for seed in range(DECODING_LAYERS) for weights in draw_weights(seed, shape)]
    name, shares = expert_shares(routing, shape.experts).popitem()
    draws = [np.random.default_rng(0).multinomial(rows, shares) for rows in DECODING_ROWS]
    programs = [
        in_jax(through_layers, draw(0, (rows, shape.hidden)), layers, jnp.asarray(sizes))
        for rows, sizes in zip(DECODING_ROWS, draws, strict=True)
    ]
    copy_seconds, *times = seconds_per_call(in_jax(jax.jit(jnp.negative), large), *programs)
    copy_rate = 2 * large.nbytes / copy_seconds
    for rows, sizes, total in zip(DECODING_ROWS, draws, times, strict=True):
        seconds = total / (len(layers) * DECODING_PASSES)
        groups = int(np.count_nonzero(sizes))
        rate = groups * layers[0].nbytes / shape.experts / seconds
        yield {
            "sizes": name,
            "rows": rows,
            "nonempty_groups": groups,
            "us": round(seconds * 1e6, 1),
            "weights_tb_per_s": round(rate / 1e12, 2),
            "copy_tb_per_s": round(copy_rate / 1e12, 2),
        }


@jax.jit
def side_by_side(rows: Array, layers: list[Array], sizes: Array) -> list[Array]:
    return [moe.grouped_matmul(rows, weights, sizes) for weights in layers]


def edges(shape: Shape, _: str | None) -> Iterator[Figures]:
    """Several matmuls in a program hide the host's time to start it."""
    rows, inner = draw(0, (shape.training_rows, shape.hidden)), shape.intermediate
    sizes = np.random.default_rng(0).multinomial(
        len(rows), expert_shares(None, shape.experts)["even"]
    )
    cases = {
        "plain": (rows, inner, sizes),
        "8 wider": (rows, inner + 8, sizes),
        "an eighth full": (rows, inner, sizes // 8),
        "rank 16": (rows, 16, sizes),
        "float32": (rows.astype(jnp.float32), inner, sizes),
    }
    large = jnp.zeros(2**30, jnp.bfloat16)
    (copy_seconds,) = seconds_per_call(in_jax(jax.jit(jnp.negative), large))
    for name, (x, width, own_sizes) in cases.items():
        matrices = shape.experts, shape.hidden, width
        layers = [draw(seed, matrices).astype(x.dtype) for seed in range(DECODING_LAYERS)]
        (seconds,) = seconds_per_call(in_jax(side_by_side, x, layers, jnp.asarray(own_sizes)))
        seconds /= len(layers)
        yield {
            "case": name,
            "us": round(seconds * 1e6, 1),
            "tflops": round(2 * int(own_sizes.sum()) * shape.hidden * width / seconds / 1e12),
            "reading_all_rows_us": round(x.nbytes / (2 * large.nbytes) * copy_seconds * 1e6, 1),
        }


def main() -> None:
    parts = {"train": train, "decode": decode, "edges": edges}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routing", help="an .npz file of expert ids, [layers, tokens, choices]")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")  # PyTorch needs the rest.
    device = jax.devices("gpu")[0].device_kind
    for part in options.parts:
        for name in options.shapes:
            for figures in parts[part](SHAPES[name], options.routing):
                line = {"device": device, "part": part, "shape": name}
                print(json.dumps(line | figures), flush=True)


if __name__ == "__main__":
    main()

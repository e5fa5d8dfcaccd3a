"""Times `Layer`'s forward pass on one GPU, in bfloat16 and in fp8, and prints JSON lines.

A time is that of one layer of a chain in one program, with a residual sum and an RMS norm after it.
The floor is reading the chosen experts at the copy rate, which counts bytes read plus written.
"""

import argparse
import concurrent.futures
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

import jax_moe_comm as moe

from expert_matmul import TRAINING_TOKENS, Shape, draw, in_jax, seconds_per_call

Array = jax.Array
Arrays = dict[str, Array]
Figures = dict[str, Any]

# So many layers take turns, and each token reads more than an L2 cache holds on its way round.
LAYERS = 4
DEEPSEEK = moe.Router(score="sigmoid", num_groups=8, top_groups=4, selection_bias=True, scale=2.5)
GPT_OSS = {"router": moe.Router(logit_bias=True), "experts": moe.ClampedSwiGLU()}
MODELS: dict[str, tuple[Shape, dict[str, Any]]] = {
    "qwen3-30b-a3b": (Shape(2048, 768, 128, 8), {}),
    "deepseek-v3": (Shape(7168, 2048, 32, 8), {"router": DEEPSEEK}),  # An eighth of its experts.
    "qwen3-next": (Shape(2048, 512, 512, 10), {}),
    "gpt-oss-20b": (Shape(2880, 2880, 32, 4), GPT_OSS),
}


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def draw_array(seed: int, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
    """Much quicker to compile than `Layer.init`, and with values of the same size."""
    if name.endswith(("_scales", "_bias")):
        return jnp.full(shape, 1 / 64 if name.endswith("_scales") else 0, dtype)
    is_scaled = dtype == jnp.bfloat16 and len(shape) == 3
    values = draw(seed, shape if is_scaled else (np.prod(shape).item(),)).reshape(shape)
    return (values / shape[0] ** 0.5 if name == "router" else values).astype(dtype)


def draw_arrays(likes: Any, seed: int = 0) -> Arrays:
    return {
        name: draw_array(16 * seed + place, name, like.shape, like.dtype)
        for place, (name, like) in enumerate(likes.items())
    }


def chain(layer: moe.Layer, calls: int, stack: list[Arrays], x: Array) -> tuple[Array, Array]:
    """Also returns how many experts the calls read, which the timed program leaves out."""
    loads = []
    for call in range(calls):
        y, stats = layer({}, stack[call % LAYERS], x)
        total = (x + y).astype(jnp.float32)
        x = (total * jax.lax.rsqrt(jnp.square(total).mean(1, keepdims=True))).astype(x.dtype)
        loads.append(stats.expert_load)
    return x, jnp.count_nonzero(jnp.stack(loads))


class Model:
    """A layer, and its chain's programs for each size of batch, which `pool` compiles."""

    def __init__(
        self, ep: moe.Group, name: str, quantization: str | None, batches: Sequence[int], pool: Any
    ) -> None:
        shape, parts = MODELS[name]
        options = {"num_experts": shape.experts, "top_k": shape.top_k, "quantization": quantization}
        self.layer = moe.Layer(
            ep, shape.hidden, shape.intermediate, **options, **parts, param_dtype=jnp.bfloat16
        )
        params, state = jax.eval_shape(self.layer.init, jax.random.key(0))
        self.likes = params | state
        self.expert_bytes = sum(
            like.size * like.dtype.itemsize // shape.experts
            for like in self.likes.values()
            if like.ndim == 3
        )
        self.programs = {tokens: pool.submit(self.compile, tokens) for tokens in batches}

    @staticmethod
    def calls(tokens: int) -> int:
        return LAYERS * (6 if tokens < TRAINING_TOKENS else 1)

    def compile(self, tokens: int) -> list[Any]:
        x = jax.ShapeDtypeStruct((tokens, self.layer.hidden_size), jnp.bfloat16)
        both = functools.partial(chain, self.layer, self.calls(tokens))
        functions = lambda *operands: both(*operands)[0], lambda *operands: both(*operands)[1]
        return [jax.jit(each).lower([self.likes] * LAYERS, x).compile() for each in functions]

    def draw(self) -> list[Arrays]:
        return [draw_arrays(self.likes, seed) for seed in range(LAYERS)]


def compare(models: Sequence[Model], copy_rate: float) -> Iterator[Figures]:
    """The models take turns, as the GPU's clock follows its power."""
    stacks = [model.draw() for model in models]
    for tokens in models[0].programs:
        x, calls = draw(0, (tokens, models[0].layer.hidden_size)), Model.calls(tokens)
        programs = [model.programs[tokens].result() for model in models]
        runs = [in_jax(own[0], stack, x) for own, stack in zip(programs, stacks, strict=True)]
        times = seconds_per_call(*runs)
        for model, stack, own, seconds in zip(models, stacks, programs, times, strict=True):
            if not jnp.isfinite(own[0](stack, x)).all():
                raise RuntimeError("the chain's result is not finite")
            floor = int(own[1](stack, x)) * model.expert_bytes / copy_rate / calls
            yield {
                "weights": stack[0]["up"].dtype.name,
                "tokens": tokens,
                "us": round(seconds / calls * 1e6, 1),
                "floor_us": round(floor * 1e6, 1),
                "speedup": round(times[0] / seconds, 2),
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 32, 128, TRAINING_TOKENS])
    options = parser.parse_args()
    device = jax.devices("gpu")[0]
    ep = moe.Group(Mesh([device], ("ep",)), "ep")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        models = {
            name: [Model(ep, name, each, options.tokens, pool) for each in (None, "fp8")]
            for name in options.models
        }
    large = jnp.zeros(2**30, jnp.bfloat16)
    copy_rate = 2 * large.nbytes / seconds_per_call(in_jax(jax.jit(jnp.negative), large))[0]
    for name, pair in models.items():
        for figures in compare(pair, copy_rate):
            line = {"device": device.device_kind, "model": name}
            print(
                json.dumps(line | figures | {"copy_tb_per_s": round(copy_rate / 1e12, 2)}),
                flush=True,
            )


if __name__ == "__main__":
    main()

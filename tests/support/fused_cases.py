"""Steps through the experts with their exchanges fused or as calls of their own."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jax_moe_comm as moe
from jax_moe_comm._layer.dropless import through_experts
from jax_moe_comm._parts.experts import routed_weights
from jax_moe_comm._parts.lora import adapters_of
from jax_moe_comm._parts.weights import MATRICES

import layer_oracle
from cases import draw, draw_ids

KINDS = {"swiglu": moe.SwiGLU(), "clamped": moe.ClampedSwiGLU(limit=1), "relu": moe.SquaredReLU()}


@dataclasses.dataclass(frozen=True)
class Case:
    ranks: int = 4
    tokens: int = 150
    top_k: int = 3
    local: int = 2
    hidden: int = 136
    inner: int = 72
    style: str = "skewed"
    kind: str = "swiglu"
    dtype: str = "bfloat16"
    frozen: tuple[str, ...] = ()
    rank: int = 0  # Of the adapters.

    def draw(self, seed=0):
        """The ids, a cotangent, and the arrays by name, each with a row for every rank."""
        rng, dtype = np.random.default_rng(seed), jnp.dtype(self.dtype)
        ids = draw_ids(
            rng, self.ranks, self.tokens, self.top_k, self.ranks * self.local, self.style
        )
        sizes = {"E": self.local, "H": self.hidden, "F": self.inner, "A": self.rank}
        table = routed_weights(KINDS[self.kind], "H")
        table |= adapters_of(table) if self.rank else {}
        shapes = {name: weight.shape(sizes) for name, weight in table.items()}
        arrays = {
            name: (draw(rng, (self.ranks, *shape)) / shape[1] ** 0.5).astype(dtype)
            for name, shape in shapes.items()
        }
        arrays["x"], cotangent = draw(rng, (2, self.ranks, self.tokens, self.hidden), dtype)
        return ids, cotangent, arrays | {"weights": draw(rng, ids.shape)}

    def layer(self, ep, ids, arrays, is_fused=True):
        return self.layer_with_usage(ep, ids, arrays, is_fused)[0]

    def layer_with_usage(self, ep, ids, arrays, is_fused=True):
        params = dict(arrays)
        operands = params.pop("x"), ids, params.pop("weights"), params
        options = {"balances": True, "is_fused": is_fused, "wire": None, "weight_inputs": False}
        return through_experts(ep, KINDS[self.kind], *operands, **options)

    def step(self, ep, ids, cotangent, arrays, is_fused=True):
        return self._step(lambda arrays: self.layer(ep, ids, arrays, is_fused), cotangent, arrays)

    def both_ways(self, ep, *arguments):
        return [self.step(ep, *arguments, is_fused=is_fused) for is_fused in (True, False)]

    def dense(self, ids, arrays):
        """For all ranks at once, on one device."""
        flat, flat_ids = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), (arrays, ids))
        x, weights = flat.pop("x"), flat.pop("weights")
        for name in flat.keys() & MATRICES if self.rank else ():
            flat[name] += flat[f"{name}_lora_a"] @ flat[f"{name}_lora_b"]
        kind, experts = KINDS[self.kind], np.arange(self.ranks * self.local)[:, None, None]
        outputs = jax.vmap(lambda own: layer_oracle.expert(jnp, kind, own, x))(flat)
        factors = jnp.where(flat_ids[None] == experts, weights[None], 0).sum(2, keepdims=True)
        y = (factors * outputs).sum(0)
        return y.reshape(arrays["x"].shape)

    def dense_step(self, ids, cotangent, arrays):
        wide = jax.tree.map(np.float32, (cotangent, arrays))
        return jax.device_get(self._step(jax.jit(lambda arrays: self.dense(ids, arrays)), *wide))

    def _step(self, layer, cotangent, arrays):
        trained = {name: array for name, array in arrays.items() if name not in self.frozen}
        with jax.default_matmul_precision("highest"):
            y, pull_back = jax.vjp(lambda trained: layer(arrays | trained), trained)
            return {"y": y, **pull_back(cotangent)[0]}

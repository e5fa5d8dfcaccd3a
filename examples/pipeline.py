"""Trains two `Layer`s as the stages of a pipeline. It needs an even number of devices."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe

STAGES, MICROBATCHES, HIDDEN, STEPS = 2, 3, 32, 20


def pipeline(layer: moe.Layer, params: Any, x: jax.Array) -> jax.Array:
    """One stage's part. The layer sees whole arrays, since only the axis "stage" is manual."""
    own, stage = jax.tree.map(lambda stacked: stacked[0], params), lax.axis_index("stage")

    def tick(arrived: jax.Array, microbatch: jax.Array) -> tuple[jax.Array, jax.Array]:
        tokens = jnp.where(stage == 0, microbatch, arrived)
        y = tokens + layer(own, {}, tokens)[0]
        return lax.ppermute(y, "stage", [(i, i + 1) for i in range(STAGES - 1)]), y

    # The last stage starts late, so the others have nothing to do in the last ticks.
    padded = jnp.pad(x, ((0, STAGES - 1), (0, 0), (0, 0)))
    return lax.scan(tick, jnp.zeros_like(x[0]), padded)[1][None, STAGES - 1 :]


def main() -> None:
    mesh = Mesh(np.reshape(jax.devices(), (STAGES, -1)), ("stage", "ep"))
    ep = moe.Group(mesh, "ep")
    layer = moe.Layer(ep, HIDDEN, 64, num_experts=4 * ep.size, top_k=2)
    params, _ = jax.vmap(layer.init)(jax.random.split(jax.random.key(0), STAGES))
    by_stage = {
        name: NamedSharding(mesh, P("stage", *s.spec)) for name, s in layer.shardings[0].items()
    }
    params, optimizer = jax.device_put(params, by_stage), optax.adamw(1e-2)
    staged = jax.shard_map(
        functools.partial(pipeline, layer),
        mesh=mesh,
        in_specs=(P("stage"), P()),
        out_specs=P("stage"),
        axis_names={"stage"},
        check_vma=False,  # With it on, the backward pass has to compute the layer again.
    )

    def objective(params: Any, x: jax.Array) -> jax.Array:
        return jnp.mean((staged(params, x)[-1] - jnp.sin(x)) ** 2)

    @jax.jit
    def step(params: Any, moments: Any, x: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, gradients = jax.value_and_grad(objective)(params, x)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, loss

    x = jax.random.normal(jax.random.key(1), (MICROBATCHES, 64, HIDDEN))
    moments, losses = optimizer.init(params), []
    for _ in range(STEPS):
        params, moments, loss = step(params, moments, x)
        losses.append(float(loss))
    ep.check()
    print(f"transport: {', '.join(ep.transports)}, loss: {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)  # They are used only if there is no accelerator.
    main()

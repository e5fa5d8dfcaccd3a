"""Trains a `Layer` in plain JAX: optax gets the params, and the state is left to the layer."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import jax_moe_comm as moe

HIDDEN, STEPS = 32, 20


def main() -> None:
    ep = moe.Group(
        jax.make_mesh((jax.device_count(),), ("ep",), (jax.sharding.AxisType.Auto,)), "ep"
    )
    router = moe.Router(score="sigmoid", selection_bias=True)
    layer = moe.Layer(ep, HIDDEN, 64, num_experts=4 * ep.size, top_k=2, router=router)
    params, state = layer.init(jax.random.key(0))
    optimizer = optax.adamw(1e-2)

    def objective(params: Any, state: Any, x: jax.Array) -> tuple[jax.Array, moe.Stats]:
        y, stats = layer(params, state, x)
        return jnp.mean((y - jnp.sin(x)) ** 2), stats

    @jax.jit
    def step(params: Any, state: Any, moments: Any, x: jax.Array) -> tuple[Any, ...]:
        (loss, stats), gradients = jax.value_and_grad(objective, has_aux=True)(params, state, x)
        updates, moments = optimizer.update(gradients, moments, params)
        state = layer.update_selection_bias(state, stats.expert_load)
        return optax.apply_updates(params, updates), state, moments, loss

    x, moments, losses = (
        jax.random.normal(jax.random.key(1), (256, HIDDEN)),
        optimizer.init(params),
        [],
    )
    for _ in range(STEPS):
        params, state, moments, loss = step(params, state, moments, x)
        losses.append(float(loss))
    ep.check()
    print(f"transport: {', '.join(ep.transports)}, loss: {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)  # They are used only if there is no accelerator.
    main()

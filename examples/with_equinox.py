"""Trains an Equinox module that holds a `Layer`."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import jax_moe_comm as moe

HIDDEN, STEPS = 32, 20


class Block(eqx.Module):
    layer: moe.Layer = eqx.field(static=True)
    params: dict[str, jax.Array]

    def __call__(self, state: dict[str, jax.Array], x: jax.Array) -> tuple[jax.Array, moe.Stats]:
        """The state is an argument, so that the optimizer never sees it."""
        y, stats = self.layer(self.params, state, x)
        return x + y, stats


def main() -> None:
    ep = moe.Group(
        jax.make_mesh((jax.device_count(),), ("ep",), (jax.sharding.AxisType.Auto,)), "ep"
    )
    layer = moe.Layer(ep, HIDDEN, 64, num_experts=4 * ep.size, top_k=2)
    params, state = layer.init(jax.random.key(0))
    model, optimizer = Block(layer, params), optax.adamw(1e-2)

    def objective(model: Block, state: Any, x: jax.Array) -> jax.Array:
        y, stats = model(state, x)
        return jnp.mean((y - jnp.sin(x)) ** 2) + 1e-2 * stats.balance_loss

    @eqx.filter_jit
    def step(model: Block, state: Any, moments: Any, x: jax.Array) -> tuple[Block, Any, jax.Array]:
        loss, gradients = eqx.filter_value_and_grad(objective)(model, state, x)
        updates, moments = optimizer.update(gradients, moments, model)
        return eqx.apply_updates(model, updates), moments, loss

    x, moments, losses = (
        jax.random.normal(jax.random.key(1), (256, HIDDEN)),
        optimizer.init(model),
        [],
    )
    for _ in range(STEPS):
        model, moments, loss = step(model, state, moments, x)
        losses.append(float(loss))
    ep.check()
    print(f"transport: {', '.join(ep.transports)}, loss: {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)  # They are used only if there is no accelerator.
    main()

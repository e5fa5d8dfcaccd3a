"""Trains a Flax Linen model that holds a `Layer`."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

import jax_moe_comm as moe

HIDDEN, STEPS = 32, 20


class Block(nn.Module):
    layer: moe.Layer

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, moe.Stats]:
        params = self.param("moe", lambda key: self.layer.init(key)[0])
        state = self.variable("state", "moe", lambda: self.layer.init(self.make_rng("params"))[1])
        y, stats = self.layer(params, state.value, nn.RMSNorm()(x))
        return x + y, stats


def main() -> None:
    ep = moe.Group(
        jax.make_mesh((jax.device_count(),), ("ep",), (jax.sharding.AxisType.Auto,)), "ep"
    )
    model = Block(moe.Layer(ep, HIDDEN, 64, num_experts=4 * ep.size, top_k=2))
    x = jax.random.normal(jax.random.key(1), (256, HIDDEN))
    variables = jax.jit(model.init)(jax.random.key(0), x)
    training = TrainState.create(
        apply_fn=model.apply, params=variables.pop("params"), tx=optax.adamw(1e-2)
    )

    def objective(params: Any, others: Any, x: jax.Array) -> jax.Array:
        y, stats = model.apply({"params": params, **others}, x)
        return jnp.mean((y - jnp.sin(x)) ** 2) + 1e-2 * stats.balance_loss

    @jax.jit
    def step(training: TrainState, others: Any, x: jax.Array) -> tuple[TrainState, jax.Array]:
        loss, gradients = jax.value_and_grad(objective)(training.params, others, x)
        return training.apply_gradients(grads=gradients), loss

    losses = []
    for _ in range(STEPS):
        training, loss = step(training, variables, x)
        losses.append(float(loss))
    ep.check()
    print(f"transport: {', '.join(ep.transports)}, loss: {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)  # They are used only if there is no accelerator.
    main()

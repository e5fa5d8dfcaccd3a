"""Trains a small MoE language model on a (data, expert) mesh, and checks it against one device."""

import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tqdm import tqdm

import jax_moe_comm as moe
from jax_moe_comm.nnx import MoE, Stats

VOCABULARY, LENGTH, HIDDEN, INTERMEDIATE, LAYERS = 32, 16, 32, 64, 2
MIN_BATCH, EXPERTS_PER_RANK, TOP_K = 16, 4, 2
STEPS, LEARNING_RATE, BALANCE_WEIGHT = 12, 2e-2, 1e-2
TOLERANCE = 1e-2  # Rounding can flip a close choice of expert, and later steps inherit that.

Array = jax.Array


class Block(nnx.Module):
    def __init__(self, ep: moe.Group, num_experts: int, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.RMSNorm(HIDDEN, rngs=rngs)
        self.qkv = nnx.Linear(HIDDEN, 3 * HIDDEN, use_bias=False, rngs=rngs)
        self.moe_norm = nnx.RMSNorm(HIDDEN, rngs=rngs)
        self.moe = MoE(
            ep,
            HIDDEN,
            INTERMEDIATE,
            num_experts=num_experts,
            top_k=TOP_K,
            data_axes="data",
            rngs=rngs,
        )

    def __call__(self, x: Array) -> tuple[Array, Stats]:
        q, k, v = jnp.split(self.qkv(self.attention_norm(x))[:, :, None], 3, axis=-1)
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True)[:, :, 0]
        y, stats = self.moe(self.moe_norm(x))
        return x + y, stats


class LanguageModel(nnx.Module):
    def __init__(self, ep: moe.Group, num_experts: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCABULARY, HIDDEN, rngs=rngs)
        keys = jax.random.split(rngs.params(), LAYERS)
        self.blocks = jax.vmap(lambda key: Block(ep, num_experts, nnx.Rngs(key)))(keys)
        self.norm = nnx.RMSNorm(HIDDEN, rngs=rngs)

    def __call__(self, tokens: Array) -> tuple[Array, Stats]:
        apply_block = jax.checkpoint(lambda x, block: block(x))
        x, stats = jax.lax.scan(apply_block, self.embed(tokens), self.blocks)
        return self.embed.attend(self.norm(x)), stats


def objective(model: LanguageModel, tokens: Array) -> tuple[Array, tuple[Array, Array]]:
    logits, stats = model(tokens[:, :-1])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
    return loss + BALANCE_WEIGHT * stats.balance_loss.mean(), (loss, stats.dropped.sum())


def train(mesh: Mesh, transport: str, num_experts: int, batches: np.ndarray) -> np.ndarray:
    """Returns the loss of each step."""
    optimizer = optax.adamw(LEARNING_RATE)
    with moe.Group(mesh, "expert", transport=transport) as ep, jax.set_mesh(mesh):
        model = jax.jit(lambda: LanguageModel(ep, num_experts, nnx.Rngs(0)))()
        # The optimizer gets only the Params. Weight decay would shrink a router's selection bias.
        graph, params, rest = nnx.split(model, nnx.Param, ...)

        def step(state: Any, rest: Any, tokens: Array) -> tuple[Any, tuple[Array, Array]]:
            def loss(params: nnx.State) -> tuple[Array, tuple[Array, Array]]:
                return objective(nnx.merge(graph, params, rest), tokens)

            params, moments = state
            gradients, report = jax.grad(loss, has_aux=True)(params)
            updates, moments = optimizer.update(gradients, moments, params)
            return (optax.apply_updates(params, updates), moments), report

        state = params, optimizer.init(params)
        # The state leaves each step sharded as it came, so the step compiles once.
        shardings = jax.tree.map(lambda array: array.sharding, state)
        compiled_step = jax.jit(step, out_shardings=(shardings, None), donate_argnums=0)
        by_batch = NamedSharding(mesh, P(("data", "expert")))
        losses, dropped = [], 0
        print(f"mesh: {dict(mesh.shape)}, transport: {', '.join(ep.transports)}")
        progress = tqdm(batches, unit="step")
        for tokens in progress:
            state, (loss, drops) = compiled_step(state, rest, jax.device_put(tokens, by_batch))
            losses.append(float(loss))
            dropped += int(drops)
            progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
        ep.check()
    print(f"dropped choices: {dropped}")
    return np.array(losses)


def main() -> int:
    jax.config.update("jax_num_cpu_devices", 8)  # They are used only if there is no accelerator.
    jax.config.update("jax_default_matmul_precision", "highest")
    devices = np.array(jax.devices())
    replicas = 2 if devices.size % 4 == 0 else 1
    mesh = Mesh(devices.reshape(replicas, -1), ("data", "expert"))
    one_device = Mesh(devices[:1, None], mesh.axis_names)
    num_experts = EXPERTS_PER_RANK * mesh.shape["expert"]

    # Each sequence counts up from a random token, in strides of 1 or 2.
    batch = math.ceil(MIN_BATCH / devices.size) * devices.size
    rng, shape = np.random.default_rng(0), (STEPS, batch, 1)
    starts, strides = rng.integers(0, VOCABULARY, shape), rng.integers(1, 3, shape)
    batches = (starts + strides * np.arange(LENGTH + 1)) % VOCABULARY

    losses = train(mesh, "auto", num_experts, batches)
    expected = train(one_device, "xla", num_experts, batches)
    error = abs(losses - expected).max() / expected.max()
    print(f"loss: {losses[0]:.3f} -> {losses[-1]:.3f}, relative error {error:.1e}")
    matches = error < TOLERANCE
    print("It matches one device." if matches else "It does NOT match one device.")
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())

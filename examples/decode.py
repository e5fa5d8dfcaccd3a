"""Decodes greedily with experts in fp8, and measures its speed and what fp8 does to the logits."""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

import jax_moe_comm as moe
from jax_moe_comm.nnx import MoE

VOCABULARY, HIDDEN, INTERMEDIATE, EXPERTS_PER_RANK, TOP_K = 64, 256, 256, 4, 2
SEQUENCES_PER_RANK, STEPS, END = 4, 16, 0
TOLERANCE = 0.1  # An e4m3 value has three bits of mantissa.

Array = jax.Array


class Decoder(nnx.Module):
    """An untrained model that sees only the last token, so that it needs no cache."""

    def __init__(self, ep: moe.Group, quantization: str | None, rngs: nnx.Rngs) -> None:
        self.embedding = nnx.Param(jax.random.normal(rngs.params(), (VOCABULARY, HIDDEN)))
        self.moe = MoE(
            ep,
            HIDDEN,
            INTERMEDIATE,
            num_experts=EXPERTS_PER_RANK * ep.size,
            top_k=TOP_K,
            quantization=quantization,
            param_dtype=jnp.bfloat16,
            rngs=rngs,
        )

    def __call__(self, tokens: Array) -> Array:
        embedding = self.embedding[...]
        # Sequences that have ended are masked, and send nothing.
        y, _ = self.moe(embedding[tokens].astype(jnp.bfloat16), tokens != END)
        return y @ embedding.T


@jax.jit
def decode(model: Decoder, prompts: Array) -> tuple[Array, Array]:
    """Returns each step's input tokens and logits. The whole loop is one program."""

    def step(tokens: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        logits = model(tokens)
        return jnp.where(tokens == END, END, logits.argmax(-1)), (tokens, logits)

    return jax.lax.scan(step, prompts, length=STEPS)[1]


def main() -> int:
    jax.config.update("jax_num_cpu_devices", 8)  # They are used only if there is no accelerator.
    mesh = Mesh(jax.devices(), ("ep",))
    prompts = np.random.default_rng(0).integers(1, VOCABULARY, SEQUENCES_PER_RANK * mesh.size)

    with moe.Group(mesh, "ep") as ep:
        model = Decoder(ep, "fp8", nnx.Rngs(0))
        for _ in range(4):  # The first run compiles, and on GPUs the next ones record graphs.
            start = time.perf_counter()
            tokens, logits = jax.device_get(decode(model, prompts))
            seconds = time.perf_counter() - start
        # The same seed gives the same weights, unquantised. They score the same tokens.
        expected = jax.device_get(
            jax.jit(Decoder.__call__)(Decoder(ep, None, nnx.Rngs(0)), tokens.T)
        )
        ep.check()
        print(f"{ep.size} x {jax.devices()[0].device_kind}, transport: {', '.join(ep.transports)}")

    print(f"{np.count_nonzero(tokens != END) / seconds:,.0f} tokens a second")
    print("first sequence:", *tokens[:, 0])
    error = np.linalg.norm(logits.swapaxes(0, 1) - expected) / np.linalg.norm(expected)
    print(f"logits: relative error {error:.1e}")
    close = error < TOLERANCE
    print(f"It is {'close' if close else 'NOT close'} to the unquantised model.")
    return 0 if close else 1


if __name__ == "__main__":
    sys.exit(main())

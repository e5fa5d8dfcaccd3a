"""A model's first run, in which XLA and the driver load kernels and graphs between the calls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P

from jax_moe_comm.nnx import MoE

from cases import draw

RANKS, LAYERS, EXPERTS, HIDDEN = 8, 12, 64, 512


@pytest.mark.timed
@pytest.mark.rigs("threads-direct")
@pytest.mark.any_rig
def test_a_scan_over_layers(rig):
    """XLA instantiates a loop's graphs in the second iteration, while other ranks' calls wait."""
    rng = np.random.default_rng(40)
    x, router = (draw(rng, (rows, HIDDEN), jnp.bfloat16) for rows in (4 * RANKS, EXPERTS))
    weights = (draw(rng, (EXPERTS, HIDDEN, HIDDEN)) / 1024).astype(jnp.bfloat16)

    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh, timeout=4)
        sizes = {"num_experts": EXPERTS, "top_k": 6, "param_dtype": jnp.bfloat16}
        layer = nnx.eval_shape(lambda: MoE(ep, HIDDEN, HIDDEN, rngs=nnx.Rngs(0), **sizes))
        layer.router = nnx.Param(world.put(mesh, np.ascontiguousarray(router.T), P()))
        layer.gate, layer.up, layer.down = map(nnx.Param, world.put(mesh, [weights] * 3))

        def model(layer, x):
            return lax.scan(lambda x, _: (x + layer(x)[0], None), x, length=LAYERS)[0]

        tokens = world.put(mesh, x)
        program = jax.jit(model).lower(layer, tokens).compile()
        ep.reset()  # This lines the ranks up, which have taken different times to compile.
        return [world.call(ep, program, layer, tokens) for _ in range(2)]

    first, second = (y.astype(np.float32) for y in rig.run(job, RANKS))
    assert np.isfinite(first).all()
    assert (first != x.astype(np.float32)).any()
    np.testing.assert_array_equal(first, second)

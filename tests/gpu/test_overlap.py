"""Groups that overlap give the bits of those that do not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe
from jax_moe_comm._experts.exchanges import own_and_borrowed

from test_nnx_dropless import layer_of

RANKS, TOKENS, TOP_K, EXPERTS, WIDTH = 3, 96, 2, 6, 128


def assert_same_bits(plain, overlapped):
    for expected, actual in zip(*map(jax.tree.leaves, (plain, overlapped)), strict=True):
        assert np.isfinite(expected.astype(np.float32)).all()
        assert actual.tobytes() == expected.tobytes()


@pytest.mark.rigs("threads")
@pytest.mark.any_rig
def test_every_kind_of_call_gives_the_same_bits_beside_a_persistent_matmul(rig):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((RANKS * TOKENS, WIDTH)).astype(jnp.bfloat16)
    ids = np.argsort(rng.gumbel(size=(len(x), EXPERTS)) - np.arange(EXPERTS))[:, -TOP_K:]
    weights = rng.random(ids.shape, np.float32)
    matrices = (rng.standard_normal((EXPERTS, WIDTH, WIDTH)) / 12).astype(jnp.bfloat16)

    def job(world):
        mesh = world.mesh()
        arguments = world.put(mesh, (x, weights, matrices, ids.astype(np.int32)))

        def run(overlap):
            ep = world.group(mesh, overlap=overlap, num_sms=4)

            def layer(x, weights, matrices, ids):
                slot_ids, spares = ep.balance(ids, num_experts=EXPERTS)
                members = own_and_borrowed(ep._team, matrices, spares)
                rows, route = ep.dispatch(x, slot_ids, num_experts=2 * EXPERTS)
                rows = moe.grouped_matmul(rows, members, route.group_sizes, shared_sms=4 * overlap)
                y = ep.combine(rows, route, weights)
                # This depends on none of those calls, so it may run between them.
                return y + ep.all_to_all(x)

            @jax.shard_map(mesh=mesh, in_specs=P("ep"), out_specs=P("ep"))
            def step(x, weights, matrices, ids):
                def layers(x, weights, matrices):
                    body = jax.checkpoint(lambda x, _: (layer(x, weights, matrices, ids), None))
                    return lax.scan(body, x, length=3)[0]

                y, pull_back = jax.vjp(layers, x, weights, matrices)
                return y, pull_back(y)

            return world.call(ep, jax.jit(step), *arguments)

        return run(False), run(True)

    assert_same_bits(*rig.run(job, RANKS))


@pytest.mark.rigs("processes-direct")  # The router's gradient takes NCCL.
@pytest.mark.any_rig
def test_a_layer_in_chunks_gives_the_same_bits(rig):
    rng = np.random.default_rng(1)
    x = rng.standard_normal((2 * 400, 64)).astype(jnp.bfloat16)
    shapes = [(64, 8), *[(8, 64, 64)] * 3]
    weights = [rng.standard_normal(shape, np.float32) / 8 for shape in shapes]
    x[:, 0], weights[0][0, :2] = 1, 2  # The second rank has to borrow experts.

    def job(world):
        mesh = world.mesh()
        arguments = world.put(mesh, weights, P()), world.put(mesh, x)

        def run(overlap):
            ep = world.group(mesh, overlap=overlap, num_sms=4)

            def step(weights, x):
                y, pull_back = jax.vjp(lambda w, x: layer_of(ep, w, chunks=2)(x)[0], weights, x)
                return y, pull_back(y)

            return world.call(ep, jax.jit(step), *arguments)

        return run(False), run(True)

    assert_same_bits(*rig.run(job, 2))

"""The calls under JAX's transformations and in every kind of `shard_map`."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from jax_moe_comm import PerRank, Ragged

import oracle
from cases import assert_close, assert_route, assert_same, by_rank, draw, draw_ids, run

RANKS, TOKENS, TOP_K, EXPERTS, WIDTH = 2, 7, 3, 6, 8
LAYOUT = Ragged(16, align=2)  # Small enough to drop some choices.


def inputs(seed=3, ranks=RANKS):
    rng = np.random.default_rng(seed)
    ids = draw_ids(rng, ranks, TOKENS, TOP_K, EXPERTS, "messy")
    return draw(rng, (ranks, TOKENS, WIDTH)), ids, draw(rng, ids.shape)


def layer(ep, x, ids, weights):
    """Uses each call, with weights on the way there and on the way back."""
    rows, route = ep.dispatch(x, ids, num_experts=EXPERTS, layout=LAYOUT)
    return ep.combine(jnp.sin(rows) * ep.redispatch(x, route, weights), route, weights)


def dense_layer(x, kept, weights):
    """The same on one device, given the oracle's word on which choices are kept."""
    return jnp.sin(x) * x * jnp.where(kept, weights**2, 0).sum(-1, keepdims=True)


def kept_of(ids):
    return oracle.Routing(ids, EXPERTS, LAYOUT).route()["kept"]


def check_like_dense(rig, transform, **options):
    """`transform(f, x, weights)` must give the same for the layer as for its dense twin."""
    x, ids, weights = inputs()

    def calls(ep, x, ids, weights):
        return transform(lambda x, weights: layer(ep, x, ids, weights), x, weights)

    def dense(x, kept, weights):
        return transform(lambda x, weights: dense_layer(x, kept, weights), x, weights)

    actual = run(rig, calls, x, ids, weights, **options)
    expected = jax.jit(jax.vmap(dense))(x, kept_of(ids), weights)
    jax.tree.map(lambda a, b: assert_close(a, np.asarray(b), 1e-4), actual, expected)


def gradient(f, argnums=(0, 1)):
    return jax.grad(lambda x, weights: jnp.sin(f(x, weights)).sum(), argnums)


def gradient_norm(f):
    return lambda *primals: sum((part**2).sum() for part in gradient(f)(*primals))


def scanned(f, x, weights):
    return lax.scan(lambda x, _: (jnp.tanh(f(x, weights)), None), x, length=3)[0]


def branches(f, x, weights):
    # The index is a loop counter so that XLA keeps both branches, and all ranks decide alike.
    def step(x, index):
        return lax.cond(index == 1, f, lambda x, _: x / 2, x, weights), None

    return lax.scan(step, x, jnp.arange(3))[0]


def batch_of(value):
    return jnp.stack([value, -value / 2, value + 1])


TRANSFORMS = {
    "grad": lambda f, x, w: (f(x, w), gradient(f)(x, w)),
    "grad of one": lambda f, x, w: (gradient(f, 0)(x, w), gradient(f, 1)(x, w)),
    "jvp": lambda f, x, w: jax.jvp(f, (x, w), (jnp.cos(x), jnp.cos(w))),
    "jvp of grad": lambda f, x, w: jax.jvp(gradient(f), (x, w), (jnp.cos(x), jnp.cos(w))),
    "grad of grad": lambda f, x, w: jax.grad(gradient_norm(f), (0, 1))(x, w),
    "grad of jvp": lambda f, x, w: gradient(lambda x, w: jax.jvp(f, (x, w), (x, w))[1])(x, w),
    "scan": lambda f, x, w: gradient(functools.partial(scanned, f))(x, w),
    "cond": lambda f, x, w: gradient(functools.partial(branches, f))(x, w),
    "while": lambda f, x, w: lax.while_loop(
        lambda state: state[0] < 2, lambda state: (state[0] + 1, f(state[1], w)), (0, x)
    )[1],
    "checkpoint": lambda f, x, w: gradient(jax.checkpoint(f))(x, w),
    "vmap of rows": lambda f, x, w: jax.vmap(f, (2, None))(batch_of(x).transpose(1, 2, 0), w),
    "vmap of weights": lambda f, x, w: jax.vmap(f, (None, 0))(x, batch_of(w)),
    "vmap of grad": lambda f, x, w: jax.vmap(gradient(f))(batch_of(x), batch_of(w)),
    "grad of vmap": lambda f, x, w: gradient(jax.vmap(f, (0, None)))(batch_of(x), w),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(rig, name):
    check_like_dense(rig, TRANSFORMS[name])


def test_without_check_vma(rig):
    check_like_dense(rig, TRANSFORMS["grad"], check_vma=False)


def test_eager(rig):
    x, ids, weights = inputs()
    assert_close(
        run(rig, layer, x, ids, weights, jit=False),
        np.asarray(dense_layer(x, kept_of(ids), weights)),
    )


def test_vmap_over_routing(rig):
    x, ids, weights = (np.stack(arrays, 1) for arrays in zip(inputs(4), inputs(5), strict=True))
    out = run(rig, lambda ep, *a: jax.vmap(functools.partial(layer, ep))(*a), x, ids, weights)
    kept = np.stack([kept_of(ids[:, 0]), kept_of(ids[:, 1])], 1)
    assert_close(out, np.asarray(dense_layer(x, kept, weights)))


def test_vmap_of_one_leaf_keeps_the_rest_unbatched(rig):
    x, ids, weights = inputs()

    def calls(ep, x, ids, weights):
        def send(x):
            (rows, others), route = ep.dispatch((x, weights), ids, num_experts=EXPERTS)
            return rows, others, route

        return jax.vmap(send, 1, (1, None, None))(x)

    rows, others, route = run(rig, calls, x, ids, weights)
    routing = oracle.Routing(ids, EXPERTS, Ragged())
    assert_same(rows, routing.scatter(x))
    assert_same(others, routing.scatter(weights))
    assert_route(route, routing)


def test_weights_as_a_payload_get_their_gradient(rig):
    x, ids, weights = inputs()

    def by_rank_layer(ep, ids, x, weights):
        (rows, factors), route = ep.dispatch(
            (x, weights), ids, num_experts=EXPERTS, layout=PerRank()
        )
        factor = jnp.where(route.expert_ids >= 0, factors**2, 0).sum(-1, keepdims=True)
        return ep.combine(jnp.sin(rows) * rows * factor, route)

    def calls(ep, x, ids, weights):
        return gradient(functools.partial(by_rank_layer, ep, ids))(x, weights)

    valid = (ids >= 0) & (ids < EXPERTS)
    expected = gradient(lambda x, weights: dense_layer(x, valid, weights))(x, weights)
    for actual, wanted in zip(run(rig, calls, x, ids, weights), expected, strict=True):
        assert_close(actual, np.asarray(wanted), 1e-4)


MESHES = {
    # name: mesh shape, axis names, the group's axes, the manual axes, whether axes are Explicit
    "inner axis": ((2, 2), ("data", "ep"), ("ep",), ("data", "ep"), False),
    "outer axis": ((2, 2), ("ep", "data"), ("ep",), ("data", "ep"), True),
    "two axes, out of order": (
        (2, 2, 2),
        ("a", "data", "b"),
        ("b", "a"),
        ("data", "b", "a"),
        False,
    ),
    "partly manual": ((2, 2), ("model", "ep"), ("ep",), ("ep",), False),
    "partly manual, explicit": ((2, 2), ("ep", "model"), ("ep",), ("ep",), True),
}


@pytest.mark.parametrize("name", MESHES)
def test_meshes_with_grad_from_outside(rig, name):
    shape, names, axes, manual, explicit = MESHES[name]
    teams = 2 if "data" in manual else 1
    per_team = [inputs(seed, 2 ** len(axes)) for seed in range(teams)]
    x, ids, weights = map(np.concatenate, zip(*per_team, strict=True))

    def value_and_gradient(f, x, weights):
        out, pull_back = jax.vjp(f, x, weights)
        return out, *pull_back(x)

    def job(world):
        mesh = world.mesh(shape, names, explicit)
        ep = world.group(mesh, axes)
        mapped = by_rank(functools.partial(layer, ep), mesh, manual, axis_names=set(manual))
        program = jax.jit(
            lambda x, ids, w: value_and_gradient(lambda x, w: mapped(x, ids, w), x, w)
        )
        return world.call(ep, program, *world.put(mesh, (x, ids, weights), P(manual)))

    kept = np.concatenate([kept_of(ids) for _, ids, _ in per_team])
    expected = value_and_gradient(lambda x, w: dense_layer(x, kept, w), x, weights)
    for actual, wanted in zip(rig.run(job, np.prod(shape)), expected, strict=True):
        assert_close(actual, np.asarray(wanted), 1e-4)


def test_routes_outlive_their_program(rig):
    """Two routes leave a `shard_map`, are stored, and come back in the other order."""
    (x, first, weights), (_, second, _) = inputs(6), inputs(7)
    flat = functools.partial(jax.tree.map, lambda array: array.reshape(-1, *array.shape[2:]))

    def run_flat(function, *arguments):
        def job(world):
            mesh = world.mesh()
            ep = world.group(mesh)
            mapped = jax.shard_map(
                functools.partial(function, ep), mesh=mesh, in_specs=P("ep"), out_specs=P("ep")
            )
            return world.call(ep, jax.jit(mapped), *world.put(mesh, arguments))

        return rig.run(job, RANKS)

    def send(ep, x, all_ids):
        return [ep.dispatch(x, ids, num_experts=EXPERTS, layout=LAYOUT) for ids in all_ids]

    def bring_back(ep, sent, weights):
        return [ep.combine(rows, route, weights) for rows, route in reversed(sent)]

    stored = pickle.dumps(run_flat(send, flat(x), flat([first, second])))
    outs = run_flat(bring_back, pickle.loads(stored), flat(weights))
    for out, ids in zip(outs, [second, first], strict=True):
        assert_close(out, flat(x * np.where(kept_of(ids), weights, 0).sum(-1, keepdims=True)))


def test_replays_follow_their_inputs_and_repeat_their_bits(rig):
    """XLA records the calls in a CUDA graph, after which the handlers no longer run."""
    steps = [inputs(seed % 4, 8) for seed in range(8)]

    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh)
        program = jax.jit(by_rank(functools.partial(layer, ep), mesh))
        arguments = world.put(mesh, steps)
        outs = [program(*step) for step in arguments]
        ep.check()
        return outs

    outs = rig.run(job, 8)
    for out, again, (x, ids, weights) in zip(outs[:4], outs[4:], steps[:4], strict=True):
        assert_close(out, np.asarray(dense_layer(x, kept_of(ids), weights)))
        assert_same(again, out)

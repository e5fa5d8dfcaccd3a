"""Ranks that disagree, and routes of junk: an error that says so, and no stray access."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import jax_moe_comm as moe

import oracle
from cases import assert_same, by_rank, draw_ragged, run
from trouble import EXPERTS, IDS, RANKS, ROUTING, TOP_K, X, assert_poisoned, own, round_trip


def outcome_of(world, ep, program, arguments):
    """This rank's results and its group's error message. The group works again afterwards."""
    outcome = own(program(*arguments)), world.error_message(ep)
    ep.reset()
    return outcome


def dispatch(ep, x, ids, **options):
    return ep.dispatch(x, ids, **{"num_experts": EXPERTS} | options)[0]


ODD_ONES_OUT = {
    "width": lambda ep, x, ids: dispatch(ep, x[:, :32], ids),
    "dtype": lambda ep, x, ids: dispatch(ep, x.view(jnp.int32), ids),
    "tokens": lambda ep, x, ids: dispatch(ep, x[:1], ids[:1], layout=moe.Ragged(180)),
    "layout": lambda ep, x, ids: dispatch(ep, x, ids, layout=moe.PerExpert()),
    "capacity": lambda ep, x, ids: dispatch(ep, x, ids, layout=moe.Ragged(4)),
    "wire": lambda ep, x, ids: dispatch(ep, x, ids, wire="fp8"),
    "call": lambda ep, x, ids: ep.broadcast(x),
}


@pytest.mark.overlap
@pytest.mark.parametrize("name", ODD_ONES_OUT)
def test_ranks_that_disagree(rig, name):
    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh)
        call = ODD_ONES_OUT[name] if world.process == 2 else dispatch
        program = jax.jit(by_rank(lambda x, ids: (call(ep, x, ids), x + 0), mesh))
        arguments = world.put(mesh, (X, IDS))
        return outcome_of(world, ep, program, arguments)

    for rank, ((rows, x), message) in enumerate(rig.run_each(job, RANKS)):
        assert "disagree on the call, its shapes, its dtypes or its layout" in message
        assert np.isnan(rows).all() if rows.dtype.kind == "f" else (rows == -(2**31)).all()
        assert_same(x, X[rank])


@pytest.mark.rigs("stream")
def test_ranks_that_run_different_algorithms(rig):
    """They wait for each other in different places, so only their heartbeats can tell."""

    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh)

        # Equal groups are one group, so this is the same call on another transport.
        odd_one = world.group(mesh)
        odd_one._team = dataclasses.replace(ep._team, transport="direct")

        def calls(x, ids):
            rows, route = ep.dispatch(x, ids, num_experts=EXPERTS)
            return (odd_one if world.process == 2 else ep).combine(rows, route)

        program, arguments = jax.jit(by_rank(calls, mesh)), world.put(mesh, (X, IDS))
        transports = re.findall(r"transport = (\d)", program.lower(*arguments).as_text())
        return transports, *outcome_of(world, ep, program, arguments)

    for rank, (transports, out, message) in enumerate(rig.run_each(job, RANKS)):
        assert transports == ["1", "0" if rank == 2 else "1"]
        assert np.isnan(out).all()
        assert message.startswith("combine failed")
        assert "disagree on the call" in message


def test_a_mesh_in_another_order(rig):
    def job(world):
        ep = world.group(world.mesh())
        mesh = Mesh(world.devices[::-1], ("ep",))
        program, arguments = round_trip(ep, mesh), world.put(mesh, (X, IDS))
        return outcome_of(world, ep, program, arguments)

    for results, message in rig.run_each(job, RANKS):
        assert_poisoned(*results)
        assert "not in the group's order" in message


def test_calls_after_a_failure_are_poisoned_even_if_they_hear_of_nothing_to_send(rig):
    lists = draw_ragged(np.random.default_rng(7), RANKS, 12, len(X[0]), 40, overlap=True)

    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh)

        def calls(x, starts, *lists):
            _, received = ep.all_to_all_v(x, jnp.full(RANKS, -1), capacity=4)
            return ep.ragged_all_to_all(x, jnp.vstack([x, x]), starts + received.dropped, *lists)

        program, arguments = jax.jit(by_rank(calls, mesh)), world.put(mesh, (X, *lists))
        return outcome_of(world, ep, program, arguments)

    for out, message in rig.run_each(job, RANKS):
        assert np.isnan(out).all()
        assert message.startswith("all_to_all_v failed")


@pytest.mark.any_rig
def test_a_route_from_another_group(rig):
    def job(world):
        mesh = world.mesh()
        first, second = world.group(mesh), world.group(mesh, num_sms=2)

        def calls(x, ids):
            return second.combine(*first.dispatch(x, ids, num_experts=EXPERTS))

        return world.call(
            [first, second], jax.jit(by_rank(calls, mesh)), *world.put(mesh, (X, IDS))
        )

    assert_same(rig.run(job, RANKS), ROUTING.combine(ROUTING.scatter(X)))


@pytest.mark.parametrize("layout", [moe.Ragged(align=4), moe.PerExpert()], ids=repr)
@pytest.mark.any_rig
def test_a_route_of_junk_stays_in_bounds(rig, layout):
    extremes = np.array([-(2**31), -1, 0, 1, 2, 3, 60, 179, 180, 192, 2**31 - 1], np.int32)
    junk = np.random.default_rng(9).choice(extremes, (RANKS, 1000))

    def spoiled(tree, junk):
        leaves, structure = jax.tree.flatten(tree)
        parts = [junk[90 * i :][: leaf.size] for i, leaf in enumerate(leaves)]
        return structure.unflatten(
            p.reshape(a.shape).astype(a.dtype) for p, a in zip(parts, leaves, strict=True)
        )

    def calls(ep, x, ids, junk):
        rows, route = ep.dispatch(x, ids, num_experts=EXPERTS, layout=layout)
        route = spoiled(route, junk)
        out, pull_back = jax.vjp(lambda y, w: ep.combine(y, route, w), rows, x[:, :TOP_K])
        received = spoiled(ep.all_to_all_v(x, jnp.full(RANKS, 2), capacity=20)[1], junk)
        back, push = jax.vjp(lambda y: ep.all_to_all_v_2d_inverse(y, received, capacity=20), x)
        return rows, x + 0, (ep.redispatch(x, route), out, pull_back(x), back, push(x))

    rows, x, _ = run(rig, calls, X, IDS, junk)
    assert_same(rows, oracle.Routing(IDS, EXPERTS, layout).scatter(X))
    assert_same(x, X)

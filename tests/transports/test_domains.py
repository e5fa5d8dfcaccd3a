"""Groups of several domains. `--all-on-domains` also runs the rest of the suite on them."""

import logging
import math
import queue
import re
import types
import warnings
from logging.handlers import QueueHandler

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe
from jax_moe_comm._doctor import diagnosis, report, round_trip_timing
from jax_moe_comm._runtime import devices, fabric, failures, selection
from jax_moe_comm._runtime.bootstrap import Bootstrap

import oracle
import rigs
import test_collectives
import test_indexed
import test_round_trip
import test_transforms
from cases import assert_close, assert_route, assert_same, by_rank, draw, draw_ids, run

pytestmark = pytest.mark.rigs("by")


@pytest.fixture
def rng():
    return np.random.default_rng(70)


# Most of the suite's jobs have two ranks. These have eight, and so several domains of several.
CORE = {
    "by rank": (test_round_trip.test_default_layouts, 8, moe.PerRank()),
    "one token": (test_round_trip.test_shapes, "one token"),
    "splits": (test_collectives.test_all_to_all_v_2d, "padded"),
    "slices": (test_collectives.test_ragged_all_to_all, 8, 1, False),
    "whole arrays": (test_collectives.test_whole_arrays, 8),
    "indices": (test_indexed.test_rows_and_their_gradient, 8, 12, 70, 64),
    "a mesh": (test_transforms.test_meshes_with_grad_from_outside, "two axes, out of order"),
}


@pytest.mark.parametrize("name", CORE)
def test_the_core_of_the_suite(rig, name):
    test, *arguments = CORE[name]
    test(rig, *arguments)


def test_second_derivatives_of_a_layer_that_drops(rig):
    x, ids, weights = test_transforms.inputs(ranks=8)
    kept, transform = test_transforms.kept_of(ids), test_transforms.TRANSFORMS["jvp of grad"]
    assert (~kept & (ids >= 0) & (ids < test_transforms.EXPERTS)).any()

    def calls(ep, x, ids, weights):
        return transform(lambda x, w: test_transforms.layer(ep, x, ids, w), x, weights)

    expected = transform(lambda x, w: test_transforms.dense_layer(x, kept, w), x, weights)
    actual = run(rig, calls, x, ids, weights)
    jax.tree.map(lambda a, b: assert_close(a, np.asarray(b), 1e-4), actual, expected)


def test_a_balanced_layer_drops_nothing(rig, rng):
    ids, layout = draw_ids(rng, 8, 12, 2, 16, "skewed"), moe.Ragged(capacity_factor=1)
    x, gains = draw(rng, (8, 12, 8)), draw(rng, (8, 2, 8))

    def calls(ep, ids, x, gains):
        slot_ids, spares = ep.balance(ids, num_experts=16)
        rows, route = ep.dispatch(x, slot_ids, num_experts=32, layout=layout)
        by_slot = jnp.vstack([gains, ep.move_experts(gains, spares)])
        return slot_ids, spares, ep.combine(rows * by_slot[route.row_experts], route)

    slot_ids, spares, out = run(rig, calls, ids, x, gains)
    expected_ids, expected_spares = oracle.balance(ids, 16, 2)
    assert_same(slot_ids, expected_ids)
    assert_same(spares, np.stack([expected_spares] * 8))
    assert_close(out, x * gains.reshape(16, 8)[ids].sum(2))


@pytest.mark.parametrize(
    "layout",
    [moe.Ragged(capacity_factor=3, align=4, zero_padding=False), moe.PerExpert(40)],
    ids=repr,
)
def test_a_round_trip_and_its_gradients(rig, rng, layout):
    """Most tokens of one rank choose the first domain, which takes 4 domains a second round."""
    ids = draw_ids(rng, 8, 60, 2, 24, "messy")
    ids[5, 3:, 1] = 1
    test_round_trip.check_round_trip(rig, ids, 24, layout, 40)


def test_the_most_leaves_by_rank(rig, rng):
    ids, layout = draw_ids(rng, 8, 40, 2, 16, "skewed"), moe.PerRank(zero_padding=False)
    x, routing = list(draw(rng, (16, 8, 40))), oracle.Routing(ids, 16, layout)
    rows, route = run(rig, lambda ep, *a: ep.dispatch(*a, num_experts=16, layout=layout), x, ids)
    assert_route(route, routing)
    for moved, leaf in zip(rows, x, strict=True):
        assert_same(moved[routing.used()], routing.scatter(leaf)[routing.used()])


def test_rows_and_the_sums_of_domains_are_quantised_once(rig, rng):
    ids = draw_ids(rng, 8, 5, 4, 16)
    routing = oracle.Routing(ids, 16, moe.Ragged())
    x = draw(rng, (8, 5, 200))
    # The sums of whole numbers are exact, so only the wire rounds them.
    y = rng.integers(-99, 99, (8, routing.rows, 200)).astype(np.float32)

    def calls(ep, ids, x, y):
        rows, route = ep.dispatch(x, ids, num_experts=16, wire="nvfp4")
        kept = ep.dispatch(x, ids, num_experts=16, wire="fp8", dequantize=False)[0]
        return rows, kept.dequantize(x.dtype), ep.combine(y, route, wire="fp8")

    rows, restored, out = run(rig, calls, ids, x, y)
    assert_same(restored, routing.scatter(x, wire="fp8"))
    assert_same(rows, routing.scatter(x, wire="nvfp4"))
    domains = ids // 2 // rig.domain_size
    sums = np.stack([routing.combine(y, domains == domain) for domain in np.unique(domains)])
    assert_close(out, np.apply_along_axis(oracle.through_wire, -1, sums, "fp8").sum(0), 1e-6)


def round_trip(ep, experts=256):
    def calls(x, ids, weights):
        layout = moe.Ragged(capacity_factor=1.25)
        return ep.combine(*ep.dispatch(x, ids, num_experts=experts, layout=layout), weights)

    return jax.jit(jax.shard_map(calls, mesh=ep.mesh, in_specs=P("ep"), out_specs=P("ep")))


def traced_round_trip(ep, tokens, width):
    """In float16, since CPUs widen bfloat16 in collectives."""
    sharding = NamedSharding(ep.mesh, P("ep"))
    arguments = [
        jax.ShapeDtypeStruct((ep.size * tokens, columns), dtype, sharding=sharding)
        for columns, dtype in [(width, np.float16), (8, np.int32), (8, np.float32)]
    ]
    return round_trip(ep).trace(*arguments)


def compiled_round_trip(*arguments):
    return traced_round_trip(*arguments).lower().compile({"xla_backend_optimization_level": 0})


def bytes_from_other_domains(program, domain_size):
    """What rank 0 receives from other domains, if each collective in the program runs once."""
    collective = r" = (.*?) (all-[a-z-]+|collective-[a-z-]+|reduce-scatter|ragged-[a-z-]+)\((.*)"
    total = 0
    for results, name, rest in re.findall(collective, program.as_text()):
        # From jax 0.11 on, a collective over the whole axis names it instead of listing its ranks.
        groups = re.search(r"replica_groups=(?:\{\{(0[\d,]*)\}|mesh\S+=(\d+)\] \{'ep'\})", rest)
        peers = groups[1].split(",") if groups[1] else range(int(groups[2]))
        arrays = re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", results)
        size = sum(math.prod(map(int, re.findall(r"\d+", f"{bits},{s}"))) for bits, s in arrays) / 8
        share = {"all-to-all": size / len(peers), "all-gather": size / len(peers)}.get(name, size)
        total += share * sum(int(peer) >= domain_size for peer in peers)
    return total


def test_a_token_crosses_to_the_other_domain_once_each_way():
    mesh, tokens, width = Mesh(jax.devices(), ("ep",)), 128, 1024

    def rows_each_way(**options):
        program = compiled_round_trip(moe.Group(mesh, "ep", **options), tokens, width)
        return bytes_from_other_domains(program, 4) / (2 * tokens * width * 2)

    assert 1 <= rows_each_way(domain_size=4) <= 1.1
    assert rows_each_way() >= 4


def print_growth():
    for ranks in (64, 256):
        ep = moe.Group(Mesh(jax.devices()[:ranks], ("ep",)), "ep", domain_size=8)
        memory = compiled_round_trip(ep, 1024, 7168).memory_analysis()
        for_gpus = traced_round_trip(ep, 1024, 7168).lower(lowering_platforms=("cuda",))
        print(memory.temp_size_in_bytes, for_gpus.as_text().count("\n"))


def test_memory_and_the_program_do_not_grow_with_the_domains():
    """The program's length stands in for its compile time, which a busy machine would blur."""
    script = "import test_domains; test_domains.print_growth()"
    output = rigs.run_alone("-c", script, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="256")
    few, many = (np.float64(line.split()) for line in output.splitlines()[-2:])
    assert many[0] <= 1.3 * few[0]
    assert many[1] <= 1.1 * few[1]


@pytest.mark.parametrize(
    ("transport", "hops"),
    [("direct", ("direct", "xla")), ("stream", ("stream", "xla")), ("nvshmem", ("xla", "nvshmem"))],
)
def test_a_named_transport_takes_its_hop(transport, hops):
    """An abstract mesh has no GPUs that "auto" could find for the inner hop."""
    ep = moe.Group(AbstractMesh((8,), ("ep",)), "ep", transport=transport, domain_size=2)
    assert ep.transports == hops
    shapes = [((800, 64), jnp.bfloat16), ((800, 2), np.int32), ((800, 2), np.float32)]
    sharding = NamedSharding(ep.mesh, P("ep"))
    arguments = [jax.ShapeDtypeStruct(*shape, sharding=sharding) for shape in shapes]
    text = round_trip(ep).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert f"@jax_moe_comm_{'nvshmem_' * (transport == 'nvshmem')}combine" in text


def test_which_ranks_make_up_each_hop():
    mesh = Mesh(np.reshape(jax.devices(), (4, 2)), ("ep", "data"))
    spec = moe.Group(mesh, "ep", domain_size=2)._spec
    inner, outer = spec.hop_within(2, "xla"), spec.hop_between(2, "xla")
    assert inner.teams().tolist() == [[0, 2], [4, 6], [1, 3], [5, 7]]
    assert outer.teams().tolist() == [[0, 4], [2, 6], [1, 5], [3, 7]]
    assert (inner.ranks_in_group(7), outer.ranks_in_group(7)) == ([2, 3], [1, 3])
    assert len({spec.key, inner.key, outer.key, moe.Group(mesh, "ep")._spec.key}) == 4


@pytest.mark.parametrize(
    ("domain_size", "error", "message"),
    [
        (3, ValueError, "domain_size must divide the 8 ranks of 'ep', but got 3"),
        (16, ValueError, "domain_size must divide the 8 ranks"),
        (0, ValueError, "domain_size"),
        (2.0, TypeError, "domain_size"),
    ],
)
def test_a_wrong_domain_size(domain_size, error, message):
    with pytest.raises(error, match=message):
        moe.Group(Mesh(jax.devices(), ("ep",)), "ep", domain_size=domain_size)


@pytest.mark.rigs("hosts-xla")
def test_auto_finds_the_hosts(rig, rng):
    """Two processes of four devices say that they are on different hosts."""
    x, ids, weights = draw(rng, (8, 6, 8)), draw_ids(rng, 8, 6, 2, 8), draw(rng, (8, 6, 2))

    def job(world):
        def outcome(devices, shape=-1, names=("ep",)):
            with warnings.catch_warnings(record=True, action="always") as caught:
                mesh = Mesh(np.reshape(devices, shape), names)
                _, ep = (moe.Group(mesh, "ep") for _ in range(2))
            assert all(warning.filename == outcome.__code__.co_filename for warning in caught)
            return repr(ep), [str(warning.message) for warning in caught]

        in_order = sorted(world.devices, key=lambda device: device.process_index)
        outcomes = {"one host": outcome(in_order)}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(devices, "host_id", lambda: f"host {world.process}")
            patch.setattr(selection, "_reasons_given", set())
            outcomes["in order"] = outcome(in_order)
            outcomes["a host each"] = outcome(in_order, (2, 4), ("data", "ep"))
            outcomes["two of each"] = outcome(in_order, (4, 2), ("ep", "model"))
            outcomes["mixed"] = outcome(world.devices)
            outcomes["unequal"] = outcome(in_order[:6])
            ep = moe.Group(Mesh(in_order, ("ep",)), "ep")
            patch.setattr(fabric, "fabric_of", lambda _: "rack")
            outcomes["one fabric"] = outcome(world.devices)
            patch.setattr(fabric, "fabric_of", lambda d: None if d == in_order[0] else "rack")
            outcomes["a GPU outside it"] = outcome(in_order)

        def calls(x, ids, weights):
            return ep.combine(*ep.dispatch(x, ids, num_experts=8), weights)

        arguments = world.put(ep.mesh, (x, ids, weights))
        return outcomes, world.call(ep, jax.jit(by_rank(calls, ep.mesh)), *arguments)

    outcomes, out = rig.run(job, 8)
    assert_close(out, x * weights.sum(2, keepdims=True))
    flat, two_level = "transports=('xla',))", "transports=('xla', 'xla'), domain_size="
    for name, (shown, reason) in {
        "one host": (flat, None),
        "in order": (two_level + "4)", None),
        "a host each": (flat, None),
        "two of each": (two_level + "2)", None),
        "one fabric": (flat, None),
        "a GPU outside it": (two_level + "4)", None),
        "mixed": (flat, "mixes its hosts.*consecutive along the group's axes"),
        "unequal": (flat, r"unequal numbers of its ranks, \[2, 4\].*consecutive"),
    }.items():
        described, warned = outcomes[name]
        assert described.endswith(shown), name
        assert [bool(re.search(reason, text)) for text in warned] == [True] * bool(reason), name


@pytest.mark.rigs("hosts-xla")
def test_the_doctor_reports_on_two_hosts(rig, tmp_path):
    """The second process finds fault with the flat group, and the first one's file says so."""

    def job(world):
        def exchange(ep):
            if world.process == 1 and ep.transports == ("xla",):
                raise ValueError("a planted fault")
            return 1.0

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(devices, "host_id", lambda: f"host {world.process}")
            patch.setattr(diagnosis, "_exchange", exchange)
            patch.setattr(diagnosis, "time_round_trip", timed)
            return report.write_report(path, world.process, lambda: diagnosis.examine(None, [2]))

    def timed(ep, tokens):
        return round_trip_timing.time_round_trip(ep, tokens) if len(ep.transports) == 2 else 1.0

    path = tmp_path / "report.txt"
    assert rig.run_each(job, 8) == [False, False]
    first, second = path.read_text().split("Process 1 reports")
    assert "2 of 4 rank(s), as found\n  'auto' takes xla within domains, xla between" in first
    assert re.search(r"xla between: works.*\n +2 token\(s\) a rank: [\d.]+ us", first)
    assert "direct within domains: cannot work here" in first
    assert "xla: FAILED: a planted fault" in second
    assert second.endswith("1 of 2 processes passed.\n")


@pytest.mark.rigs("hosts-xla")
def test_a_failed_hop_is_logged_in_every_process(rig):
    """A main thread that waits in NCCL could not raise. The endpoints here are stand-ins."""

    def job(world):
        bootstrap, logged = Bootstrap(world.devices, 4, 10), queue.Queue()
        bootstrap.run_everywhere(lambda: None)
        endpoint = types.SimpleNamespace(
            count_executions_anew=lambda refusal: None,
            pause_executions=lambda: 1,
        )
        failure = failures.Failure("a reason", 1) if world.process else None
        logger, handler = logging.getLogger("jax_moe_comm"), QueueHandler(logged)
        logger.addHandler(handler)
        agreement = failures.FailureAgreement(bootstrap, [endpoint], lambda _: failure, logs=True)
        message = logged.get(timeout=10).getMessage()
        logger.removeHandler(handler)
        bootstrap.run_everywhere(lambda: None)
        agreement.end(everywhere=True)
        return message

    assert rig.run_each(job, 2) == ["jax_moe_comm: a reason"] * 2

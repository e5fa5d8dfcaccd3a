"""Low latency for small calls, and the pipeline of `direct` for large ones."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_moe_comm as moe
from jax_moe_comm._base.constants import DelayPoint, LowLatency, packed_room, staged_tokens

import oracle
from cases import assert_route, assert_same, assert_same_bits, by_rank, draw, draw_ids, run
from trouble import own

RANKS, EXPERTS = 4, 18  # The last rank has fewer experts than the others.

# Only there do the ranks' kernels run side by side.
pytestmark = pytest.mark.rigs("threads-direct")


@dataclasses.dataclass(frozen=True)
class Trip:
    """A dispatch of bfloat16 rows, and their combine."""

    tokens: int
    top_k: int
    width: int
    layout: object
    style: str = "messy"
    wire: str | None = None
    experts: int = EXPERTS

    def draw(self, rng):
        ids = draw_ids(rng, RANKS, self.tokens, self.top_k, self.experts, self.style)
        weights = None if isinstance(self.layout, moe.PerRank) else draw(rng, ids.shape)
        return draw(rng, (RANKS, self.tokens, self.width), jnp.bfloat16), ids, weights

    def dispatch(self, ep, x, ids):
        return ep.dispatch(x, ids, num_experts=self.experts, layout=self.layout, wire=self.wire)

    def run(self, ep, x, ids, weights):
        rows, route = self.dispatch(ep, x, ids)
        return rows, ep.combine(rows, route, weights, wire=self.wire), route

    def expect(self, x, ids, weights):
        routing = oracle.Routing(ids, self.experts, self.layout)
        rows = routing.scatter(x, wire=self.wire)
        return rows, routing.combine(rows, weights, self.wire), routing


def the_largest(layout):
    """The most tokens, choices and bytes that fit a low-latency dispatch and its combine."""
    return Trip(128, 16, 7168, layout)


@pytest.mark.rigs("threads")
@pytest.mark.parametrize(
    "layout",
    [moe.Ragged(600, align=8, pad_empty=True), moe.PerExpert(100), moe.PerRank()],
    ids=repr,
)
@pytest.mark.any_rig
def test_both_algorithms_give_the_same_bits(rig, layout):
    trips = [
        Trip(1, 8, 7168, layout),  # Short messages.
        Trip(5, 3, 232, layout),  # A row ends one word into a message.
        Trip(97, 5, 2696, layout, "skewed"),  # So it does here, with long messages.
        Trip(70, 3, 1032, layout, experts=RANKS),  # Only repeated ids make duplicates.
        the_largest(layout),  # By expert, most choices are dropped.
    ]
    rng = np.random.default_rng(40)
    problems = [trip.draw(rng) for trip in trips]
    odd_bytes = draw(rng, (RANKS, 97, 1801), np.uint8)

    def calls(ep, problems, odd_bytes):
        x, ids, _ = problems[2]
        fields, _ = trips[2].dispatch(ep, (odd_bytes[:, :3], x, odd_bytes), ids)
        return [trip.run(ep, *own) for trip, own in zip(trips, problems, strict=True)], fields

    outcomes = []
    for rig.low_latency in (LowLatency.WHERE_IT_FITS, LowLatency.NEVER):
        outcomes.append(run(rig, calls, problems, odd_bytes))
    results, fields = outcomes[0]
    for trip, problem, (rows, out, route) in zip(trips, problems, results, strict=True):
        expected_rows, expected_out, routing = trip.expect(*problem)
        assert_route(route, routing)
        assert_same_bits(rows, expected_rows)
        assert_same(out, expected_out)
    x, ids, _ = problems[2]
    scatter = oracle.Routing(ids, EXPERTS, layout).scatter
    jax.tree.map(assert_same_bits, fields, tuple(map(scatter, (odd_bytes[..., :3], x, odd_bytes))))
    jax.tree.map(assert_same_bits, *outcomes)


@pytest.mark.parametrize(
    ("trip", "fitting_calls"),
    [
        (Trip(1, 2, 64, moe.PerRank()), ["dispatch", "combine"]),
        (the_largest(moe.Ragged(64)), ["dispatch", "combine"]),
        (Trip(128, 2, 7176, moe.Ragged(64)), []),
        (Trip(128, 17, 64, moe.Ragged(64)), ["dispatch"]),
        (Trip(129, 2, 64, moe.Ragged(64)), ["combine"]),
    ],
    ids=["smallest", "largest", "too wide", "too many choices", "too many tokens"],
)
def test_ranks_that_disagree_on_the_algorithm(rig, trip, fitting_calls):
    """One rank never takes low latency, so exactly the calls that fit it must fail."""
    problem = trip.draw(np.random.default_rng(41))

    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh)
        x, ids, weights = world.put(mesh, problem)
        agreed = jax.jit(by_rank(lambda x, ids: trip.dispatch(ep, x, ids), mesh))
        sent = world.call(ep, agreed, x, ids)
        world.low_latency = LowLatency.NEVER if world.process == 2 else LowLatency.WHERE_IT_FITS
        world.inject_faults(ep)
        calls = {
            "dispatch": (lambda x, ids: trip.dispatch(ep, x, ids)[0], x, ids),
            "combine": (lambda *arguments: ep.combine(*arguments), *sent, weights),
        }
        outcomes = {}
        for name, (call, *arguments) in calls.items():
            program = jax.jit(by_rank(call, mesh))
            outcomes[name] = own(program(*arguments)), world.error_message(ep)
            ep.reset()
        return outcomes

    rows, out, _ = trip.expect(*problem)
    for rank, outcomes in enumerate(rig.run_each(job, RANKS)):
        for name, expected in {"dispatch": rows, "combine": out}.items():
            result, message = outcomes[name]
            if name in fitting_calls:
                assert message.startswith(f"{name} failed")
                assert "disagree on the call" in message
                assert np.isnan(result).all()
            else:
                assert message == "no error"
                assert_same(result, expected[rank])


@pytest.mark.rigs("threads-stream")
def test_stream_takes_low_latency_for_one_token_by_default(rig):
    """So a rank that never takes it disagrees with the others."""
    trip = Trip(1, 2, 64, moe.PerRank())
    x, ids, _ = trip.draw(np.random.default_rng(43))

    def job(world):
        mesh = world.mesh()
        world.low_latency = LowLatency.NEVER if world.process == 2 else LowLatency.BY_SIZE
        ep = world.group(mesh)
        jax.jit(by_rank(lambda *given: trip.dispatch(ep, *given), mesh))(*world.put(mesh, (x, ids)))
        message = world.error_message(ep)
        ep.reset()
        return message

    assert all("disagree on the call" in message for message in rig.run_each(job, RANKS))


def count_right_turns(rig, trips, turns, repeats=1, points=DelayPoint, fixed_ns=0, **group_options):
    """Makes the trips again and again in a loop, with delayed warps, and checks each on the
    device. Returns how many turns of each trip were right, on each rank.

    Each turn scales the tokens by another power of two. That scales every result exactly, and keeps
    what an earlier turn left in memory from passing for this one's. Each row is `repeats` copies of
    itself, which keeps the oracle quick.
    """
    rng = np.random.default_rng(42)
    problems = [trip.draw(rng) for trip in trips]
    expected = [trip.expect(*problem)[:2] for trip, problem in zip(trips, problems, strict=True)]

    def job(world):
        mesh = world.mesh()
        ep = world.group(mesh, **group_options)
        world.inject_faults(ep, points, fixed_ns=fixed_ns, random_ns=50_000)

        def calls(tally, problems, expected):
            def turn(index, tally):
                factor = (1 << index % 7).astype(jnp.bfloat16)
                are_right = []
                for trip, (x, *choices), wanted in zip(trips, problems, expected, strict=True):
                    x, rows, out = (jnp.tile(array, repeats) * factor for array in (x, *wanted))
                    sent, combined, _ = trip.run(ep, x, *choices)
                    are_right.append((sent == rows).all() & (combined == out).all())
                return tally + jnp.stack(are_right).astype(tally.dtype)

            return lax.fori_loop(0, turns, turn, tally)

        program = jax.jit(by_rank(calls, mesh))
        tally = world.put(mesh, np.zeros((RANKS, len(trips)), np.int32))
        arguments = world.put(mesh, (problems, expected))
        return world.call(ep, program, tally, *arguments)

    return rig.run(job, RANKS)


@pytest.mark.rigs("threads")
def test_calls_that_alternate_between_algorithms_and_sizes(rig, delays):
    """Short and long messages take turns in the same cells, beside some that nobody reads."""
    trips = [
        Trip(1, 4, 1024, moe.Ragged()),
        Trip(100, 3, 2048, moe.Ragged(40)),
        Trip(2, 1, 512, moe.PerRank(), "one expert"),  # Only headers hold most ranks back.
        Trip(130, 16, 256, moe.PerExpert(200)),  # Neither call fits low latency.
        Trip(120, 4, 2048, moe.PerRank()),
        Trip(140, 2, 512, moe.Ragged()),  # Only the combine fits.
    ]
    rig.low_latency = LowLatency.WHERE_IT_FITS
    assert (count_right_turns(rig, trips, turns=300) == 300).all()


@pytest.mark.rigs("threads-direct", "threads-stream")
def test_links_may_tear_whatever_nccl_lets_them(rig, delays):
    """The halves of each flagged word land apart, and the start of each line before its end."""
    trips = [
        Trip(3, 4, 1024, moe.Ragged()),
        Trip(20, 4, 2056, moe.PerRank()),
        Trip(130, 16, 256, moe.PerExpert(200)),  # Too large for low latency.
    ]
    torn = {"points": [DelayPoint.IN_FLAGGED_STORE], "fixed_ns": 20_000}
    assert (count_right_turns(rig, trips, turns=20, **torn) == 20).all()


@pytest.mark.parametrize("wire", [None, "fp8", "nvfp4"])
@pytest.mark.any_rig
def test_a_pipeline_of_many_steps(rig, delays, wire):
    """Each of two blocks has 100 tokens, and up to 300 steps: more than its ring of notes holds."""
    trips = [
        Trip(200, 4, 384, moe.Ragged(), wire=wire),  # A token has a staging row for each choice.
        Trip(200, 6, 384, moe.Ragged(330), wire=wire),  # It has one for each rank, and some drop.
    ]
    rig.low_latency = LowLatency.NEVER
    assert (count_right_turns(rig, trips, turns=20, repeats=23, num_sms=2) == 20).all()


@pytest.mark.rigs("threads-direct", "threads-stream")
@pytest.mark.any_rig
def test_one_block_takes_every_work_item(rig, delays):
    """So it goes when other kernels hold the SMs. Each item must start from a clean block."""
    trips = [
        Trip(3, 4, 256, moe.Ragged()),
        Trip(90, 4, 1024, moe.Ragged(300)),
        Trip(90, 3, 256, moe.PerExpert(100), experts=RANKS),
        Trip(90, 4, 256, moe.PerRank()),
        Trip(60, 4, 256, moe.Ragged(), wire="fp8"),
        Trip(1600, 4, 32, moe.Ragged()),  # These two count in a phase of their own.
        Trip(1600, 4, 32, moe.PerRank()),
    ]
    late_blocks = {"points": [DelayPoint.BEFORE_TICKETS], "fixed_ns": 3_000_000}
    for mode in (LowLatency.NEVER, LowLatency.WHERE_IT_FITS):
        rig.low_latency = mode
        assert (count_right_turns(rig, trips, turns=5, num_sms=4, **late_blocks) == 5).all(), mode


@pytest.mark.parametrize("wire", [None, "nvfp4"])
def test_a_combine_in_several_kernels(own_rig, delays, wire):
    """The sums take three kernels, or two if they are packed. The last has the fewest tokens."""
    trip, repeats = Trip(521, RANKS, 128, moe.Ragged(880), wire=wire), 2048
    values = trip.width * repeats
    staged_bytes = packed_room(values) if wire else 2 * values
    assert staged_tokens(trip.tokens, RANKS * staged_bytes) == (261 if wire else 174)
    rig = own_rig(RANKS, XLA_PYTHON_CLIENT_MEM_FRACTION="0.04")
    assert (count_right_turns(rig, [trip], turns=3, repeats=repeats) == 3).all()

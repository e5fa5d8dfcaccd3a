"""A small batch's calls keep the promises of an exchange, and have the bits of separate calls."""

import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from inference_cases import BIASED, FP8, GROUPED, Case
from jax import lax

import jax_moe_comm as moe
from jax_moe_comm._base.constants import DelayPoint
from jax_moe_comm._layer.dropless import through_experts

from cases import assert_same_bits, by_rank, draw, draw_ids, run
from trouble import lined_up, own

pytestmark = pytest.mark.rigs("threads")

RANKS = 4


@pytest.mark.parametrize(
    ("case", "style"),
    [
        (Case(4, 7168, 64, 16, 8), "distinct"),
        (Case(4 * 128, 1032, 520, 32, 3, BIASED), "messy"),
        (Case(4 * 20, 512, 256, 16, 2, dtype="float32"), "one expert"),
        (Case(4 * 3, 128, 64, 8, 2), "none"),
        (Case(4 * 9, 768, 272, 16, 4, FP8), "messy"),
    ],
    ids=["one token", "the most tokens", "one busy rank", "no choices", "fp8"],
)
@pytest.mark.any_rig
def test_it_has_the_bits_of_separate_calls(rig, case, style):
    rng, (arrays, x) = np.random.default_rng(160), case.by_ranks(RANKS)
    params = {name: array for name, array in arrays.items() if "router" not in name}
    ids = draw_ids(rng, RANKS, x.shape[1], case.top_k, case.experts, style)
    kind = case.parts.get("experts", moe.SwiGLU())

    def both_ways(ep, *operands):
        assert "moe_inference" in str(
            jax.make_jaxpr(lambda: moe.routed_experts(ep, *operands, kind))()
        )
        options = {"balances": False, "is_fused": False, "wire": None, "weight_inputs": False}
        separate = through_experts(ep, kind, *operands, **options, keeps_codes=case.parts == FP8)
        return moe.routed_experts(ep, *operands, kind), separate

    small, separate = run(rig, both_ways, x, ids, draw(rng, ids.shape), params)
    assert np.isfinite(small[0]).all() and small[0].any() == (style != "none")
    jax.tree.map(assert_same_bits, small, separate)


CASES = [Case(4, 1096, 72, 16, 4, {"router": GROUPED}), Case(4 * 40, 1024, 256, 16, 3, FP8)]


@pytest.mark.parametrize(
    ("points", "delays_ns", "fenced"),
    [
        (list(DelayPoint), {"random_ns": 40_000}, False),
        (list(DelayPoint), {"random_ns": 40_000}, True),
        ([DelayPoint.IN_FLAGGED_STORE], {"fixed_ns": 20_000}, True),
        ([DelayPoint.BEFORE_TICKETS], {"fixed_ns": 1_000_000}, False),
    ],
    ids=["random delays", "fenced links", "torn stores", "one block"],
)
@pytest.mark.any_rig
def test_layers_in_a_loop_with_delays(rig, delays, points, delays_ns, fenced):
    """Each turn has other tokens, so what an earlier one left in memory cannot pass for its own."""
    turns, problems = 60, [case.by_ranks(RANKS) for case in CASES]

    def job(world):
        mesh = world.mesh()
        os.environ["JAX_MOE_COMM_FENCED"] = str(int(fenced))
        ep = world.group(mesh, timeout=25 + fenced)
        os.environ.pop("JAX_MOE_COMM_FENCED", None)

        def looped(problems):
            def turn(index):
                pairs = zip(CASES, problems, strict=True)
                return [case.layer(ep)({}, a, jnp.roll(x, index, 1))[0] for case, (a, x) in pairs]

            return lax.map(turn, jnp.arange(turns))

        on_device = world.put(mesh, problems)
        calm = world.call(ep, jax.jit(by_rank(looped, mesh)), on_device)
        world.inject_faults(ep, points, **delays_ns)
        delayed = world.call(ep, jax.jit(by_rank(looped, mesh)), on_device)
        return calm, delayed, all(each.is_fenced() for each in ep._connection.endpoints.values())

    calm, delayed, was_fenced = rig.run(job, RANKS)
    assert was_fenced or not fenced
    jax.tree.map(assert_same_bits, delayed, calm)
    for case, y in zip(CASES, calm, strict=True):
        case.assert_right(*case.draw(RANKS), y[:, 0].reshape(case.tokens, -1))


@pytest.mark.timed
@pytest.mark.rigs("threads-direct", "processes-stream")
@pytest.mark.parametrize("trouble", ["absent", "other widths"])
def test_a_failure_names_the_rank_and_poisons_the_result(rig, trouble):
    case, timeout = CASES[0], {"absent": 2.4, "other widths": 2.5}[trouble]
    odd = Case(4, 1104, 72, 16, 4, case.parts)

    def job(world):
        mesh, is_odd = world.mesh(), world.process == 1
        ep = world.group(mesh, timeout=timeout)

        def compiled(case):
            given = world.put(mesh, case.by_ranks(RANKS))
            program = jax.jit(by_rank(lambda *given: case.layer(ep)({}, *given)[0], mesh))
            return lined_up(ep, program, *given), given

        program, given = compiled(odd if is_odd and trouble == "other widths" else case)
        start = time.monotonic()
        y = None if is_odd and trouble == "absent" else own(program(*given))
        message, seconds = world.error_message(ep), time.monotonic() - start
        program, given = compiled(case)
        return y, message, seconds, own(world.call(ep, program, *given))

    outcomes = rig.run_each(job, RANKS)
    case.assert_right(*case.draw(RANKS), np.concatenate([again for *_, again in outcomes]))
    for y, message, seconds, _ in outcomes[:1] + outcomes[2:]:
        assert message.startswith("dispatch failed"), message
        assert ("rank 1 did not make the call" if trouble == "absent" else "disagree") in message
        assert seconds < timeout + 2
        assert np.isnan(y).all()

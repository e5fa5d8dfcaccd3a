"""The experts' passes with their exchanges: against a dense layer, and against separate calls.

On `xla` the same passes run with each exchange as a call of its own, which checks their rules.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import jax_moe_comm as moe
from jax_moe_comm._doctor import layer_timing
from jax_moe_comm._parts.weights import MATRICES

from cases import assert_close, assert_same, run
from fused_cases import Case

SMALL = {"ranks": 2, "tokens": 40, "hidden": 16, "inner": 24, "dtype": "float32"}


def assert_near(actual, expected, tolerance):
    """By the norm, since one rounding of a pre-activation can cross a clamp."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        miss = np.linalg.norm(np.float32(actual[name]) - wanted)
        assert miss <= tolerance * np.linalg.norm(wanted), name


@pytest.mark.rigs("cpu-xla")
@pytest.mark.parametrize(
    "options",
    [{"kind": "clamped"}, {"top_k": 1, "frozen": ("x", "down")}, {"rank": 3, "frozen": MATRICES}],
)
def test_the_passes_match_a_dense_layer(rig, options):
    case = Case(**SMALL | options)
    arguments = case.draw()
    assert_near(run(rig, case.step, *arguments), case.dense_step(*arguments), 1e-5)


@pytest.mark.rigs("cpu-xla", "threads-direct")
@pytest.mark.any_rig
def test_forward_mode_and_second_derivatives(rig):
    case = Case(**SMALL, rank=2)
    ids, _, arrays = case.draw()

    def derivatives(layer, arrays):
        def value_and_gradients(arrays):
            y, pull_back = jax.vjp(layer, arrays)
            return y, pull_back(y)

        with jax.default_matmul_precision("highest"):
            return jax.jvp(value_and_gradients, (arrays,), (jax.tree.map(jnp.cos, arrays),))[1]

    actual = run(
        rig, lambda ep, ids, a: derivatives(lambda a: case.layer(ep, ids, a), a), ids, arrays
    )
    expected = jax.jit(lambda a: derivatives(lambda a: case.dense(ids, a), a))(arrays)
    jax.tree.map(lambda a, b: assert_close(a, np.asarray(b), tolerance=1e-4), actual, expected)


CASES = {
    "packed": Case(),
    "a row for each rank": Case(ranks=3, top_k=5, local=4, kind="relu", dtype="float16"),
    "messy ids and biases": Case(ranks=8, top_k=8, style="messy", kind="clamped"),
    "most rows borrowed": Case(tokens=700, top_k=2, style="one expert", hidden=1160),
    "one token": Case(ranks=2, tokens=1, top_k=1, local=1, hidden=8, inner=8),
    "top-32, and wide": Case(ranks=2, tokens=90, top_k=32, local=20, hidden=264, inner=1032),
    "frozen experts": Case(frozen=MATRICES),
    "adapters": Case(tokens=700, top_k=2, hidden=1160, inner=264, rank=16, frozen=MATRICES),
    "wide adapters, and all trains": Case(style="messy", kind="clamped", rank=141),
    "adapters in turn": Case(kind="relu", dtype="float32", rank=3, frozen=("x", *MATRICES)),
    "frozen tokens": Case(frozen=("x", "gate")),
    "in turn, for float32": Case(dtype="float32"),
}


@pytest.mark.rigs("direct")
@pytest.mark.parametrize("name", CASES)
def test_it_has_the_bits_of_separate_calls(rig, name):
    case = CASES[name]
    arguments = case.draw()
    fused, separate = run(rig, case.both_ways, *arguments)
    jax.tree.map(assert_same, fused, separate)
    assert_near(fused, case.dense_step(*arguments), 0.1 if case.kind == "clamped" else 0.02)


def test_the_doctor_times_only_ways_that_agree(monkeypatch):
    ep, right = moe.Group(Mesh(jax.devices()[:2], ("ep",)), "ep"), layer_timing.through_experts

    def wrong_if_fused(*arguments, is_fused, **options):
        y, usage = right(*arguments, is_fused=False, **options)
        return y * (1 + is_fused), usage

    for name, size in {"_HIDDEN": 16, "_INNER": 8, "_LOCAL_EXPERTS": 4}.items():
        monkeypatch.setattr(layer_timing, name, size)
    assert min(layer_timing.time_layer(ep, 5)) > 0
    monkeypatch.setattr(layer_timing, "through_experts", wrong_if_fused)
    with pytest.raises(ValueError, match="fused calls gave other results"):
        layer_timing.time_layer(ep, 5)

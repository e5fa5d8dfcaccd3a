"""The experts' forward pass, its tangent, and the backward pass that is the tangent's transpose.

Only the tokens, the pre-activations and the sorting are needed later. With a for the activation, s
for a row's weight and g = dy @ down.T, the gradient of s is g . a, that of the pre-activations
comes from s * g, and that of `down` from s * a. So neither a nor the experts' output is kept. The
method is SonicMoE's.

`arrays` holds the tokens as "x", their `[U, k]` factors as "weights", and the experts' arrays by
name. A matrix is a list of members, and scales, a bias or an adapter have a row for each slot. With
a `Crossing`, "x" has the rank's own T tokens and a matrix only its own experts. The passes then
exchange the rest.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jax_moe_comm._base.constants import INNER_WIDTH_THAT_HIDES_SUMS
from jax_moe_comm._base.sharding import vary_alike, with_explicit_spec
from jax_moe_comm._experts import adapters, regroup
from jax_moe_comm._experts.exchanges import Crossing
from jax_moe_comm._experts.portable import Portable
from jax_moe_comm._experts.primitive import run
from jax_moe_comm._experts.steps import (
    Activated,
    Codes,
    LowRankTerm,
    Settings,
    Sorted,
    Steps,
    output_width,
    sorted_like,
)
from jax_moe_comm._matmul import fp8
from jax_moe_comm._ops.names import name_hidden, name_route, name_rows
from jax_moe_comm._parts.lora import A, B
from jax_moe_comm._parts.quantization import SCALES, is_quantized

Array = jax.Array
Arrays = dict[str, Any]


def run_experts(
    settings: Settings, ids: Array, arrays: Arrays, crossing: Crossing | None = None
) -> tuple[Array, Array]:
    """Returns each token's weighted sum over the slots that `ids` name, and the slots' rows."""
    ids, arrays, crossing = vary_alike(
        jax.tree.map(with_explicit_spec, (ids, arrays, crossing)), ()
    )
    rows = run(_sort, settings, ids, like=sorted_like(settings, ids))
    rows = name_route(rows._replace(crossing=crossing))
    if is_quantized(arrays):
        settings = dataclasses.replace(settings, is_fp8=True)
        for name in (*settings.kind._inputs, "down"):
            arrays[name] = Codes(arrays[name], arrays.pop(name + SCALES))
    arrays = adapters.joined(settings.kind._inputs, arrays)
    return _weighted_sums(settings, rows, arrays), rows.group_sizes


class _Kept(NamedTuple):
    """What the forward pass computes for the backward pass."""

    hidden: list[Array]  # The pre-activations.
    narrow: dict[str, Array]  # Any adapters' narrow rows, by the names "up" and "down".


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _weighted_sums(settings: Settings, rows: Sorted, arrays: Arrays) -> Array:
    return _forward(settings, rows, arrays, keeps_hidden=False)[0]


@functools.partial(_weighted_sums.defjvp, symbolic_zeros=True)
def _with_tangent(settings: Settings, primals: Any, tangents: Any) -> tuple[Array, Array]:
    rows, arrays = primals
    changes = {
        name: jax.tree.map(_instantiated, change, arrays[name])
        for name, change in tangents[1].items()
        if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(change))
    }
    if any(isinstance(change, Codes) for change in changes.values()):
        raise TypeError(fp8.NO_GRADIENT)
    y, kept, arrived = _forward(settings, rows, arrays, keeps_hidden=True)
    operands = rows, arrays | name_rows(arrived), name_hidden(kept), changes
    return y, run(_tangent, settings, *operands, like=y, transpose=_transpose_tangent)


def _instantiated(tangent: Any, primal: Array) -> Array:
    return jnp.zeros_like(primal) if isinstance(tangent, SymbolicZero) else tangent


def _forward(
    settings: Settings, rows: Sorted, arrays: Arrays, keeps_hidden: bool
) -> tuple[Array, _Kept, Arrays]:
    """Returns the sums, what is kept, and as "x" any tokens that have been fetched.

    It is two passes, so that `jax.checkpoint` can repeat the first alone.
    """
    inner = jax.ShapeDtypeStruct((settings.rows, output_width(arrays["up"])), settings.dtype)
    later = _some(arrays, "weights", "down", "down_bias", "down" + B)
    earlier = {name: arrays[name] for name in arrays if name not in later}
    fetched: Arrays = {}
    if rows.crossing:  # The sums keep the links busy later, so `down` is borrowed now.
        earlier["down"] = arrays["down"]
        arrived = jax.ShapeDtypeStruct((len(rows.choice_rows), arrays["x"].shape[1]), inner.dtype)
        fetched = {"x": arrived, "down": arrays["down"]}
    narrow: Any = {
        name: jax.ShapeDtypeStruct((settings.rows, arrays[name + A].shape[2]), settings.dtype)
        for name in ("up", "down")
        if name + A in arrays
    }
    hidden: Any = [inner] * len(settings.kind._inputs) * keeps_hidden
    like = inner, _Kept(hidden, narrow), fetched
    activated, kept, fetched = run(
        _up, settings, rows, earlier, like=like, keeps_hidden=keeps_hidden
    )
    if rows.crossing:
        later["down"] = [*later["down"], *fetched.pop("down")]
    y = run(_down, settings, rows, activated, _some(kept.narrow, "down"), later, like=arrays["x"])
    return y, kept, fetched


def _transpose_tangent(
    settings: Settings,
    cotangents: list[Array],
    rows: Sorted,
    arrays: Arrays,
    kept: _Kept,
    changes: Arrays,
) -> list[Any]:
    like = {name: arrays[name] for name in changes}
    if "x" in like:  # `arrays` has the tokens that were fetched.
        like["x"] = cotangents[0]
    wanted = tuple(sorted(changes))
    gradients = run(_backward, settings, rows, arrays, kept, *cotangents, like=like, wanted=wanted)
    linear = jax.tree.leaves(changes, is_leaf=ad.is_undefined_primal)
    pairs = zip(linear, jax.tree.leaves(gradients), strict=True)
    known = [None] * len(jax.tree.leaves((rows, arrays, kept)))
    return known + [gradient if ad.is_undefined_primal(x) else None for x, gradient in pairs]


# The passes.


def _sort(steps: Steps, ids: Array) -> Sorted:
    return steps.sort(ids)


def _up(
    steps: Steps, rows: Sorted, arrays: Arrays, keeps_hidden: bool
) -> tuple[Array, _Kept, Arrays]:
    needed = _some(arrays, *steps.settings.kind._inputs)
    x, matrices = steps.fetch(rows, arrays["x"], needed, later=_some(arrays, "down"))
    fetched = {"x": x, "down": matrices["down"][1:]} if rows.crossing else {}
    activated, hidden, of_up = _activate(steps, rows, {**arrays, **matrices, "x": x}, keeps_hidden)
    narrow = _narrow_of_down(steps, rows, arrays, activated)
    return activated, _Kept(hidden, narrow if of_up is None else narrow | {"up": of_up}), fetched


def _activate(steps: Steps, rows: Sorted, arrays: Arrays, keeps_hidden: bool) -> Activated:
    names = steps.settings.kind._inputs
    weights, biases = [arrays[name] for name in names], _biases(arrays, *names)
    adapter = adapters.among(arrays, *names)
    return steps.activate(rows, arrays["x"], weights, biases, keeps_hidden, adapter)


def _narrow_of_down(steps: Steps, rows: Sorted, arrays: Arrays, activated: Array) -> Arrays:
    if "down" + A not in arrays:
        return {}
    return {"down": steps.project(rows, activated, [arrays["down" + A]], [])}


def _down(steps: Steps, rows: Sorted, activated: Array, narrow: Arrays, arrays: Arrays) -> Array:
    term = LowRankTerm(narrow["down"], [arrays["down" + B]]) if narrow else None
    operands = rows, activated, arrays["down"], _biases(arrays, "down")
    multiply = functools.partial(steps.project, *operands, term=term)
    width = output_width(arrays["down"])
    return steps.multiply_and_send_back(rows, multiply, width, arrays["weights"])


def _tangent(steps: Steps, rows: Sorted, arrays: Arrays, kept: _Kept, changes: Arrays) -> Array:
    """Only forward mode runs this. No kernel is fused for it."""
    portable, matrices = Portable(steps.settings), (*steps.settings.kind._inputs, "down")
    arrays, changes = (
        {**each, **portable.borrow(rows, _some(each, *matrices))} for each in (arrays, changes)
    )
    if "x" in changes:
        changes["x"] = portable.send_tokens(rows, changes["x"])
    arrays, hidden, changes = vary_alike((arrays, kept.hidden, changes), ())
    changed, here = _some(arrays, *changes), rows._replace(crossing=None)

    def up(changed: Arrays) -> list[Array]:
        return _activate(portable, here, arrays | changed, keeps_hidden=True).hidden

    def down(hidden: list[Array], changed: Arrays) -> Array:
        activated = portable.activation(here, hidden)
        narrow = _narrow_of_down(portable, here, arrays | changed, activated)
        return _down(portable, here, activated, narrow, arrays | changed)

    d_hidden = jax.jvp(up, (changed,), (changes,))[1]
    return portable.send_back(rows, jax.jvp(down, (hidden, changed), (d_hidden, changes))[1])


def _backward(
    steps: Steps,
    rows: Sorted,
    arrays: Arrays,
    kept: _Kept,
    dy: Array,
    wanted: tuple[str, ...],
) -> Arrays:
    """The gradients of the `wanted` arrays. The others cost no kernel.

    Each exchange is followed by a matmul that can hide it, but for the last. If the matrices are
    frozen, only two such matmuls are left, and they hide what those of the forward pass do.
    """
    settings = steps.settings
    gradients: Arrays = {}
    names, slots = settings.kind._inputs, (settings.slots,)
    row_weights = regroup.choices_to_rows(rows, arrays["weights"])
    is_frozen = not any(name in wanted for name in (*names, "down"))
    for_x = _some(arrays, *names) if "x" in wanted else {}
    dy, matrices = steps.fetch(rows, dy, _some(arrays, "down"), later=for_x if is_frozen else {})
    weighted, d_hidden, dots, d_narrow = steps.differentiate(
        rows, dy, matrices["down"], kept.hidden, row_weights, adapters.among(arrays, "down")
    )
    term = adapters.backwards(steps, rows, adapters.among(arrays, *names), d_hidden)

    def of_inputs(suffix: str, inputs: Array, members: tuple[int, ...], gathered: Any) -> Arrays:
        """For the arrays of the first projections, in one kernel."""
        own = {n + suffix: d for n, d in zip(names, d_hidden, strict=True) if n + suffix in wanted}
        if not own:
            return {}
        results = steps.weights_gradient(rows, inputs, list(own.values()), members, gathered)
        return dict(zip(own, results, strict=True))

    def of_up() -> Arrays:
        return of_inputs("", arrays["x"], settings.members, "inputs")

    def of_down() -> Arrays:
        if "down" not in wanted:
            return {}
        return {
            "down": steps.weights_gradient(rows, weighted, [dy], settings.members, "outputs")[0]
        }

    def of_rows() -> Array:
        return steps.inputs_gradient(rows, d_hidden, [matrices[n] for n in names], term=term)

    if not is_frozen:
        # Nothing hides the return of the last gradient, so that is the smaller if it can hide the
        # sums.
        is_wide = weighted.shape[1] >= INNER_WIDTH_THAT_HIDES_SUMS
        first, last = (of_up, of_down) if is_wide else (of_down, of_up)
        if for_x:
            matrices = steps.borrow(rows, for_x)
        gradients |= steps.give_back(rows, first())
        if for_x:
            gradients["x"] = steps.sum_and_send_back(rows, of_rows(), None)
        gradients |= steps.give_back(rows, last())
    elif for_x:
        gradients["x"] = steps.multiply_and_send_back(rows, of_rows, dy.shape[1], None)
    if "weights" in wanted:
        for bias in _biases(arrays, "down"):  # It is part of the output that a weight scales.
            dots += steps.project(rows, dy, [bias[..., None]], [], gathered=True)[:, 0].astype(
                dots.dtype
            )
        gradients["weights"] = regroup.rows_to_choices(rows, dots)

    def add(name: str, inputs: Array, outputs: Array, gathered: Any) -> None:
        if name in wanted:
            (gradients[name],) = steps.weights_gradient(rows, inputs, [outputs], slots, gathered)

    # A bias is like a matrix of one row, whose input is 1.
    gradients |= of_inputs("_bias", jnp.ones((settings.rows, 1), settings.dtype), slots, None)
    add("down_bias", row_weights[:, None].astype(settings.dtype), dy, "outputs")
    if term and d_narrow is not None:
        add("up" + A, steps.as_inputs(arrays["x"]), term.narrow, "inputs")
        gradients |= of_inputs(B, kept.narrow["up"], slots, None)
        add("down" + A, weighted, d_narrow, None)
        scaled = row_weights[:, None] * kept.narrow["down"].astype(row_weights.dtype)
        add("down" + B, scaled.astype(settings.dtype), dy, "outputs")
    return {n: each[0][:, 0] if n.endswith("_bias") else each for n, each in gradients.items()}


def _some(arrays: Arrays, *names: str) -> Arrays:
    return {name: arrays[name] for name in names if name in arrays}


def _biases(arrays: Arrays, *matrices: str) -> list[Array]:
    return [arrays[f"{name}_bias"] for name in matrices if f"{name}_bias" in arrays]

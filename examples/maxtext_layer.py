"""A layer in the style of MaxText's sparse MoE, before and after its move to dispatch and combine.

`before` sorts the choices, exchanges them with `ragged_all_to_all`, sorts again, and undoes all
three on the way back. `ep.ragged_all_to_all(...)` stands where such a layer has
`jax.lax.ragged_all_to_all(..., axis_name="ep")`: that one line is the smallest move, and it also
runs on CPUs. `after` is the whole move.
"""

import functools
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_moe_comm as moe

TOKENS_PER_RANK, HIDDEN, EXPERTS_PER_RANK, TOP_K = 16, 64, 4, 2
TOLERANCE = 1e-4

Array = jax.Array


def choose_experts(x: Array, router: Array) -> tuple[Array, Array]:
    scores, expert_ids = lax.top_k(x @ router, TOP_K)
    return expert_ids, jax.nn.softmax(scores)


def run_experts(rows: Array, experts: Array, group_sizes: Array) -> Array:
    return jax.nn.silu(lax.ragged_dot(rows, experts, group_sizes))


def exchange(ep: moe.Group, rows: Array, sizes: Array, capacity: int) -> Array:
    """Rank `s` sends its next `sizes[s, d]` rows to rank `d`, where they are packed by source."""
    rank = lax.axis_index("ep")
    input_offsets = (sizes.cumsum(1) - sizes)[rank]
    output_offsets = (sizes.cumsum(0) - sizes)[rank]
    output = jnp.zeros_like(rows, shape=(capacity, HIDDEN))
    return ep.ragged_all_to_all(
        rows, output, input_offsets, sizes[rank], output_offsets, sizes[:, rank]
    )


def before(ep: moe.Group, x: Array, router: Array, experts: Array) -> Array:
    expert_ids, weights = choose_experts(x, router)
    choices, capacity = expert_ids.size, ep.size * expert_ids.size

    # Sort the choices by expert, and tell every rank how many each expert gets.
    order = jnp.argsort(expert_ids.ravel())
    counts = lax.all_gather(jnp.bincount(expert_ids.ravel(), length=router.shape[1]), "ep")
    counts = counts.reshape(ep.size, ep.size, EXPERTS_PER_RANK)  # Source, destination, expert.
    sizes = counts.sum(2)
    rows = exchange(ep, x[order // TOP_K], sizes, capacity)

    # Rows arrive by (source, expert). Sort them by expert, with the unused ones last.
    arrived = counts[:, lax.axis_index("ep")]
    run = (jnp.arange(capacity)[:, None] >= arrived.cumsum()).sum(1)
    local_ids = jnp.where(run < arrived.size, run % EXPERTS_PER_RANK, EXPERTS_PER_RANK)
    local_order = jnp.argsort(local_ids)
    rows = run_experts(rows[local_order], experts, arrived.sum(0))

    rows = exchange(ep, rows[jnp.argsort(local_order)], sizes.T, choices)
    rows = rows[jnp.argsort(order)].reshape(-1, TOP_K, HIDDEN)
    return jnp.einsum("tkh,tk->th", rows, weights)


def after(ep: moe.Group, x: Array, router: Array, experts: Array) -> Array:
    expert_ids, weights = choose_experts(x, router)
    rows, route = ep.dispatch(x, expert_ids, num_experts=router.shape[1])
    return ep.combine(run_experts(rows, experts, route.group_sizes), route, weights)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def forward_and_backward(
    layer: Callable[..., Array], mesh: Mesh, ep: moe.Group, *arguments: Array
) -> list[Array]:
    sharded = jax.shard_map(
        functools.partial(layer, ep), mesh=mesh, in_specs=(P("ep"), P(), P("ep")), out_specs=P("ep")
    )
    out, pull_back = jax.vjp(sharded, *arguments)
    return [out, *pull_back(jnp.cos(out))]


def main() -> int:
    jax.config.update("jax_num_cpu_devices", 8)  # They are used only if there is no accelerator.
    jax.config.update("jax_default_matmul_precision", "highest")
    mesh = Mesh(jax.devices(), ("ep",))
    rng, num_experts = np.random.default_rng(0), mesh.size * EXPERTS_PER_RANK
    x = rng.standard_normal((mesh.size * TOKENS_PER_RANK, HIDDEN), np.float32)
    router = rng.standard_normal((HIDDEN, num_experts), np.float32) / HIDDEN**0.5
    experts = rng.standard_normal((num_experts, HIDDEN, HIDDEN), np.float32) / HIDDEN**0.5

    with moe.Group(mesh, "ep") as ep:
        expected = jax.device_get(forward_and_backward(before, mesh, ep, x, router, experts))
        results = jax.device_get(forward_and_backward(after, mesh, ep, x, router, experts))
        ep.check()
        print(f"{ep.size} x {jax.devices()[0].device_kind}, transport: {', '.join(ep.transports)}")

    names = ["output", "gradient of x", "gradient of the router", "gradient of the experts"]
    errors = [
        abs(result - wanted).max() / abs(wanted).max()
        for result, wanted in zip(results, expected, strict=True)
    ]
    for name, error in zip(names, errors, strict=True):
        print(f"{name:>24}: relative error {error:.1e}")
    agree = all(error < TOLERANCE for error in errors)
    print("The two layers agree." if agree else "The two layers do NOT agree.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())

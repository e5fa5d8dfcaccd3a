"""Counts the bytes that cross between domains in a training step of `routed_experts`.

It runs a narrow layer with DeepSeek-V3's 256 experts and top-8, at three sizes. From those it tells
the weights' bytes from the tokens', and scales each to DeepSeek-V3's widths and 4096 tokens a rank.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import os
import pathlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from sections import ROOT, stretched

import jax_moe_comm as moe

HIDDEN, INNER, EXPERTS, TOP_K, TOKENS = 7168, 2048, 256, 8, 4096
# Hidden and inner widths. The weights' bytes are the difference of the first two, scaled up. A
# large inner width keeps that factor small, since it also multiplies the noise of a socket's count.
SIZES = (64, 32), (64, 1024), (128, 32)
# The CPU runtime then runs one operation after another, and so can have collectives in loops.
IN_ORDER = "--xla_cpu_multi_thread_eigen=false"

Meter = Callable[[], float]


@contextlib.contextmanager
def counting_as_on_gpus(ep: moe.Group) -> Iterator[Meter]:
    """Programs that CPUs compile meanwhile take a GPU's rounds, and count what crosses.

    The meter gives the bytes that all ranks have so far received from other domains.
    """
    ranks, size, received = np.arange(ep.size), ep._team.hops.inner.size, []
    is_foreign = ranks[:, None] // size != ranks // size

    def counted(name: str) -> Callable[..., Any]:
        collective = getattr(lax, name)

        def call(x: Any, axes: Any, *arguments: Any, **options: Any) -> Any:
            hears = np.zeros_like(is_foreign, float)  # The part of x that a rank has from another.
            if name == "ppermute":
                for source, destination in arguments[0]:
                    hears[destination, source] = 1
            else:
                for team in options.get("axis_index_groups") or [ranks]:
                    hears[np.ix_(team, team)] = 1 if name == "all_gather" else 1 / len(team)
            by_rank = (hears * is_foreign).sum(1) * x.size * x.dtype.itemsize
            jax.debug.callback(lambda rank: received.append(by_rank[rank]), lax.axis_index(axes))
            return collective(x, axes, *arguments, **options)

        return call

    def meter() -> float:
        jax.effects_barrier()
        return sum(received)

    names = "all_to_all", "all_gather", "ppermute", "pmax", "pmin"
    patches = {name: counted(name) for name in names}
    patches["platform_dependent"] = lambda *operands, default, **others: default(*operands)
    team = dataclasses.replace(ep._team, is_on_cpus=False)
    with mock.patch.multiple(lax, **patches), mock.patch.object(ep, "_team", team):
        yield meter


def loopback_bytes(ep: moe.Group) -> float:
    """NCCL takes processes that share a GPU for hosts, and joins them by sockets."""
    ep.reset()  # All processes have finished their work.
    lines = pathlib.Path("/proc/net/dev").read_text().splitlines()
    (count,) = (int(line.split()[1]) for line in lines if line.split()[0] == "lo:")
    ep.reset()
    return count


def bytes_of_steps(
    ep: moe.Group, meter: Meter, routings: Sequence[np.ndarray], hidden: int, inner: int
) -> list[float]:
    @jax.jit
    @jax.shard_map(mesh=ep.mesh, in_specs=P("ep"), out_specs=P("ep"))
    def step(ids: jax.Array, *operands: Any) -> Any:
        y, pull_back = jax.vjp(lambda x, *rest: moe.routed_experts(ep, x, ids, *rest)[0], *operands)
        return y, pull_back(y)

    def sharded(array: np.ndarray) -> jax.Array:
        sharding = NamedSharding(ep.mesh, P("ep"))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    def filled(*shape: int, dtype: Any = jnp.float16) -> jax.Array:
        return sharded(np.full(shape, 1 / 64, dtype))

    matrices = {"gate": (hidden, inner), "up": (hidden, inner), "down": (inner, hidden)}
    params = {name: filled(EXPERTS, *shape) for name, shape in matrices.items()}
    shape = routings[0].shape
    operands = filled(shape[0], hidden), filled(*shape, dtype=np.float32), params
    readings = []
    for ids in [routings[0], *routings]:  # NCCL connects in the first run.
        jax.block_until_ready(step(sharded(ids), *operands))
        readings.append(meter())
    return np.diff(readings).tolist()


def report(ep: moe.Group, meter: Meter, routings: Sequence[np.ndarray]) -> dict[str, Any]:
    counts = [bytes_of_steps(ep, meter, routings, *size) for size in SIZES]
    terms = [[hidden * inner, hidden, 1] for hidden, inner in SIZES]
    by_weight, by_value, others = np.linalg.solve(terms, counts) / ep.size / 1e6
    weights = by_weight * HIDDEN * INNER
    tokens = (by_value * HIDDEN + others) * TOKENS * ep.size / len(routings[0])
    shares = weights / (weights + tokens)
    return {
        "ranks": ep.size,
        "domains": ep._team.hops.outer.size,
        "routings": len(routings),
        "tokens_mb_a_rank": round(tokens.mean()),
        "weights_mb_a_rank": round(weights.mean()),
        "weights_share": round(shares.mean(), 3),
        "worst_weights_share": round(shares.max(), 3),
        "routings_with_crossing_weights": int((shares > 0.01).sum()),
    }


def on_cpus(domains: int, routings: Sequence[np.ndarray]) -> dict[str, Any]:
    ep = moe.Group(Mesh(jax.devices()[: 8 * domains], ("ep",)), "ep", domain_size=8)
    with counting_as_on_gpus(ep) as meter:
        return report(ep, meter, routings)


def _on_rig(world: Any, domains: int, routings: Sequence[np.ndarray]) -> dict[str, Any]:
    ep = moe.Group(world.mesh(), "ep", transport="direct", domain_size=8 // domains)
    return report(ep, functools.partial(loopback_bytes, ep), routings)


def on_one_gpu(domains: Sequence[int], routings: Sequence[np.ndarray]) -> Iterator[dict[str, Any]]:
    sys.path.append(str(ROOT / "tests" / "support"))
    import rigs
    from network_bytes import _on_rig  # The workers cannot import a function of __main__.

    settings = {"PYTHONPATH": str(ROOT / "benchmarks"), "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.02"}
    with contextlib.closing(rigs.Rig("processes", "direct", **settings)) as rig:
        for count in domains:
            yield rig.run_each(functools.partial(_on_rig, domains=count, routings=routings), 8)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routing", help="an .npz file of ids below 64, [layers, tokens, choices]")
    parser.add_argument("--domains", nargs="+", type=int, default=[2, 4], choices=[2, 4, 8])
    parser.add_argument(
        "--gpu",
        action="store_true",
        help="count what 8 processes on one GPU send through NCCL, instead of 8 CPUs a domain",
    )
    options = parser.parse_args()
    tasks = np.load(options.routing).values()
    routings = [stretched(ids, EXPERTS, TOP_K) for layers in tasks for ids in layers]
    os.environ["XLA_FLAGS"] = IN_ORDER
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8 * max(options.domains))
    on_each = (on_cpus(count, routings) for count in options.domains)
    for figures in on_one_gpu(options.domains, routings) if options.gpu else on_each:
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()

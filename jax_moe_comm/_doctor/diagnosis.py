"""Describes this install and machine, and checks an exchange on each transport that can work."""

import importlib
import importlib.metadata
import os
import platform
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_moe_comm import _matmul
from jax_moe_comm._base.errors import CommError
from jax_moe_comm._doctor.layer_timing import time_layer
from jax_moe_comm._doctor.round_trip_timing import time_round_trip
from jax_moe_comm._group import Group
from jax_moe_comm._layouts import Ragged
from jax_moe_comm._runtime import devices, fabric, links
from jax_moe_comm._runtime.bootstrap import PeerAbsentError, attempt_to
from jax_moe_comm._runtime.selection import find_domain_size, reason_for_fallback
from jax_moe_comm._runtime.spec import GroupSpec

_TOKENS, _HIDDEN, _EXPERTS_PER_RANK, _TOP_K, _TRIPS = 256, 1024, 4, 2, 10
_TIMEOUT = 30.0
_SETTINGS = ("JAX_MOE_COMM_", "NCCL_", "NVSHMEM_", "XLA_")


def examine(domain_size: int | None = None, timed_tokens: Sequence[int] = ()) -> bool:
    """Prints the report, and returns whether all is well. Every process of a job calls it."""
    _print_install()
    try:
        _print_devices()
    except RuntimeError as error:
        print(f"Not well: JAX cannot start its backend, as with a driver that is too old: {error}")
        return False
    print(f"grouped_matmul\n  {_matmul.describe(jax.local_devices()[0])}")
    mesh = Mesh(np.array(jax.devices()), ("ep",))
    domain_size, disorder = _find_domains(mesh, domain_size)
    taken = _taken_by_auto(mesh, domain_size)
    print("transports")
    working, broken = set(), []
    for name, transport, size in _candidates(domain_size):
        try:
            with warnings.catch_warnings(action="ignore"):
                ep = Group(mesh, "ep", transport=transport, timeout=_TIMEOUT, domain_size=size)
        except CommError as error:
            print(f"  {name}: cannot work here: {error.__cause__ or error}")
            continue
        with ep:
            if _try_out(ep, timed_tokens):
                working.add(transport)
            else:
                broken.append(_describe(ep.transports))
    on_gpus = jax.default_backend() == "gpu"
    if broken:
        print(f"Not well: {', '.join(broken)} failed.")
    elif on_gpus and working == {"xla"} and not disorder:
        print("Not well: there are GPUs, but only the slow xla transport works.")
    elif not on_gpus and devices.driver_version() and not _chosen_platforms():
        print("Not well: there is an NVIDIA driver, but JAX uses no GPU. Does its CUDA plugin fit?")
    else:
        reason = disorder or reason_for_fallback(_auto_spec(mesh, domain_size))
        slower = f"It works, but 'auto' takes the slower {_describe(taken)}, because {reason}."
        print(slower if disorder or (on_gpus and taken[0] != "direct") else "All is well.")
        return True
    return False


def _try_out(ep: Group, timed_tokens: Sequence[int]) -> bool:
    """It goes on after a failure, since the other processes may not have seen one."""

    def attempt(label: str, outcome: str, measure: Callable[[], object]) -> bool:
        try:
            print(f"{label}: {outcome.format(measure())}")
        except (RuntimeError, ValueError) as error:
            print(f"{label}: FAILED: {error}")
            return False
        return True

    works = "works; a checked round trip took {:.0f} us"
    is_well = attempt(f"  {_describe(ep.transports)}", works, partial(_exchange, ep))
    for tokens in timed_tokens:
        measure = partial(time_round_trip, ep, tokens)
        is_well &= attempt(f"    {tokens} token(s) a rank", "{:.1f} us", measure)
    if timed_tokens and ep.transports == ("direct",) and ep.size > 1:
        tokens = max(timed_tokens)
        times = "{0.fused_us:.0f} us fused, {0.in_turn_us:.0f} us in turn"
        label = f"    the experts' training step, {tokens} token(s) a rank"
        is_well &= attempt(label, times, partial(time_layer, ep, tokens))
    return is_well


def _auto_spec(mesh: Mesh, domain_size: int | None) -> GroupSpec:
    return GroupSpec.checked(mesh, "ep", "auto", None, _TIMEOUT, False, domain_size)


def _find_domains(mesh: Mesh, given: int | None) -> tuple[int | None, str | None]:
    """Collective. Their size if there are several, and why none were found among several hosts."""
    try:
        with attempt_to("find the domains"):
            size = given or find_domain_size(_auto_spec(mesh, None))
    except PeerAbsentError:
        raise
    except CommError as error:
        print(f"domains\n  none, because {error}")
        return None, str(error)
    print(
        f"domains\n  {mesh.size // size} of {size} rank(s), {'as given' if given else 'as found'}"
    )
    return size if size < mesh.size else None, None


def _candidates(domain_size: int | None) -> list[tuple[str, str, int | None]]:
    """Names and options. NVSHMEM comes last, since it ends the process over some errors."""
    candidates: list[tuple[str, str, int | None]] = []
    for transport in ("direct", "stream", "xla", "nvshmem"):
        candidates.append((transport, transport, None))
        if domain_size:
            hop = "between" if transport == "nvshmem" else "within"
            candidates.append((f"{transport} {hop} domains", transport, domain_size))
    return candidates


def _describe(transports: tuple[str, ...]) -> str:
    return (
        transports[0]
        if len(transports) == 1
        else "{} within domains, {} between".format(*transports)
    )


def _taken_by_auto(mesh: Mesh, domain_size: int | None) -> tuple[str, ...]:
    with (
        warnings.catch_warnings(action="ignore"),
        Group(mesh, "ep", timeout=_TIMEOUT, domain_size=domain_size) as ep,
    ):
        print(f"  'auto' takes {_describe(ep.transports)}")
        return ep.transports


def _chosen_platforms() -> str | None:
    return jax.config.values["jax_platforms"]


def _print_install() -> None:
    print(f"versions\n  Python {platform.python_version()} on {platform.platform()}")
    for package in sorted(importlib.metadata.distributions(), key=lambda package: package.name):
        if package.name.startswith(("jax", "nvidia-nccl", "nvidia-nvshmem")):
            print(f"  {package.name} {package.version}")
    try:
        print(f"build\n  {importlib.import_module('_jax_moe_comm_build').SUMMARY}")
    except ImportError:
        print("build\n  none: this is a source tree that was not installed")
    names = sorted(name for name in os.environ if name.startswith(_SETTINGS))
    print("settings", *(f"{name}={os.environ[name]}" for name in names), sep="\n  ")
    version = devices.driver_version()
    print(f"driver\n  {f'for {devices.cuda_name(version)}' if version else 'no NVIDIA driver'}")


def _print_devices() -> None:
    backend = " ".join(jax.devices()[0].client.platform_version.split())
    print(f"devices\n  {jax.device_count()} in {jax.process_count()} process(es), on {backend}")
    for device in jax.local_devices():
        print(f"  {device.id}: {device.device_kind}")
        try:
            devices.require_cuda(device)
            gpu, sms, by_cuda = devices.describe(device)
        except RuntimeError:  # The list of transports gives the reason.
            continue
        kinds, paths = links.survey(gpu, by_cuda, by_cuda)
        peers = ", ".join(
            f"{kind} ({paths.get(peer, 'path unknown')}) to {peer}"
            for peer, kind in kinds.items()
            if peer != gpu
        )
        print(f"     {gpu}, {sms} SMs; links: {peers or 'no other GPU in sight'}")
        if name := fabric.fabric_of(device):
            print(f"     NVLink fabric {name}")


def _exchange(ep: Group) -> float:
    """Returns the microseconds of a round trip. Each expert multiplies by its own number."""
    rng, experts = np.random.default_rng(0), ep.size * _EXPERTS_PER_RANK
    x = rng.integers(-99, 99, (ep.size * _TOKENS, _HIDDEN)).astype(np.float32)
    ids = rng.integers(0, experts, (len(x), _TOP_K), np.int32)
    numbers = np.arange(1, experts + 1, dtype=np.float32)

    @jax.jit
    @jax.shard_map(mesh=ep.mesh, in_specs=P("ep"), out_specs=P("ep"))
    def round_trip(x: jax.Array, ids: jax.Array, numbers: jax.Array) -> jax.Array:
        rows, route = ep.dispatch(x, ids, num_experts=experts, layout=Ragged(capacity_factor=2))
        factors = jnp.repeat(numbers, route.group_sizes, total_repeat_length=len(rows))
        return ep.combine(rows * factors[:, None], route)

    sharding = NamedSharding(ep.mesh, P("ep"))
    arguments = [
        jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
        for array in (x, ids, numbers)
    ]
    round_trip(*arguments).block_until_ready()
    start = time.perf_counter()
    outs = jax.block_until_ready([round_trip(*arguments) for _ in range(_TRIPS)])
    seconds = time.perf_counter() - start
    ep.check()
    expected = x * numbers[ids].sum(1, keepdims=True)
    for shard in (shard for out in outs for shard in out.addressable_shards):
        if not np.array_equal(shard.data, expected[shard.index]):
            raise ValueError(f"device {shard.device.id} got wrong tokens back")
    return seconds * 1e6 / _TRIPS

"""What the primitives and the transports are told about a call.

Stored pickles name `Kind`, `Origin` and `RowLayout` in this module, so they must stay here.
"""

import dataclasses
import enum
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_moe_comm._base import constants


@dataclasses.dataclass(frozen=True)
class Team:
    """A group as a program sees it. It holds no devices, so it is the same in every process."""

    axes: tuple[str, ...]
    size: int
    transport: str
    key: int
    shares_a_process: bool = False  # Whether a process may launch the kernels of several ranks.
    overlap_sms: int = 0  # The most SMs that a call takes beside computation; 0 if none may.
    # A group of several domains moves tokens in two hops, and all else by its own transport, `xla`.
    hops: "Hops | None" = None
    # A hop is among each `size` ranks of the axes that are this far apart. 0 in a whole group.
    stride: int = 0
    is_on_cpus: bool = False
    # If a token's experts are in so many of so many equal groups, it needs room in fewer domains.
    top_groups: int = 1
    num_groups: int = 1

    @property
    def shared_sms(self) -> int:
        """The SMs that a matmul should give up to a waiting call."""
        return (self.hops.inner if self.hops else self).overlap_sms

    @property
    def has_kernels(self) -> bool:
        """Whether its programs are for GPUs that have the CUDA kernels."""
        return (self.hops.inner if self.hops else self).transport != "xla"


class Hops(NamedTuple):
    inner: Team  # The ranks of one domain.
    outer: Team  # The ranks with one position in their domains.


class Kind(enum.IntEnum):
    """Stored routes refer to this class by its name, so it is not the generated one itself."""

    RAGGED = constants.LayoutKind.RAGGED.value
    PER_EXPERT = constants.LayoutKind.PER_EXPERT.value
    PER_RANK = constants.LayoutKind.PER_RANK.value


@dataclasses.dataclass(frozen=True)
class Origin:
    """The group that made a placement. Axes of size 1 do not affect ranks, and are left out."""

    axes: tuple[str, ...]
    mesh_shape: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, team: Team) -> "Origin":
        """For a call that is being traced, inside its `shard_map`."""
        mesh = jax.sharding.get_abstract_mesh()
        sizes = {str(axis): size for axis, size in mesh.shape.items() if size > 1}
        axes = tuple(axis for axis in map(str, team.axes) if axis in sizes)
        return cls(axes, tuple(sorted(sizes.items())))

    @property
    def arrangement(self) -> tuple[object, ...] | None:
        """How the group lies in its mesh, whatever the axes are called. None if it is the mesh."""
        names = [name for name, _ in self.mesh_shape]
        if list(self.axes) == names:
            return None
        return tuple(map(names.index, self.axes)), tuple(size for _, size in self.mesh_shape)

    def conflicts_with(self, other: "Origin | None") -> bool:
        """Whether the two surely have other ranks. On another mesh, an axis may be renamed."""
        return other is not None and self.mesh_shape == other.mesh_shape and self.axes != other.axes


@dataclasses.dataclass(frozen=True, eq=False)
class RowLayout:
    """A layout with its sizes worked out. Rows form groups: local experts, or source ranks."""

    kind: Kind
    shape: tuple[int, ...]
    groups: int
    zero_padding: bool
    align: int = 1
    pad_empty: bool = False
    origin: Origin | None = None  # A pickle of format 1 lacks it, and so reads this default.

    def __eq__(self, other: object) -> bool:
        """JAX compares tree structures with this, in `scan` and in the cache of `jit` alike.

        So layouts differ if one's group must refuse the other's route. One with no origin counts as
        made by a whole mesh, which lets a new route take the place of such a stored one.
        """
        return isinstance(other, RowLayout) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[object, ...]:
        sizes = self.kind, self.shape, self.groups, self.zero_padding, self.align, self.pad_empty
        return *sizes, self.origin and self.origin.arrangement

    def made_by(self, team: Team) -> "RowLayout":
        return dataclasses.replace(self, origin=Origin.of(team))

    def check_origin(self, name: str, team: Team) -> None:
        if self.origin is not None and self.origin.conflicts_with(Origin.of(team)):
            raise ValueError(
                f"{name} must come from a group over the same axes as this one, {team.axes}, but "
                f"was made by a group over {self.origin.axes}"
            )

    @property
    def rows(self) -> int:
        return math.prod(self.shape)

    def padded(self, loads: jax.Array) -> jax.Array:
        """The rows that Ragged gives to groups of `loads` tokens, if there is room."""
        return jnp.maximum(-(-loads // self.align), int(self.pad_empty)) * self.align


class Placement(NamedTuple):
    """Where each choice goes. PerRank lists only a token's first choice on each rank."""

    ranks: jax.Array  # [T, k]; -1 where nothing moves
    rows: jax.Array  # [T, k]; the row on that rank
    filled: jax.Array  # [groups]; how many rows of each of this rank's groups hold a token

    def refused_unless(self, is_sound: jax.Array) -> "Placement":
        """A call along a refused one poisons all ranks' results, and fails a group of kernels."""
        return self._replace(filled=jnp.where(is_sound, self.filled, constants.FAULTY))

    @property
    def is_sound(self) -> jax.Array:
        return self.filled[0] != constants.FAULTY


class Traffic(NamedTuple):
    """The rows that one rank sends to another."""

    most: int
    if_even: float


@dataclasses.dataclass(frozen=True)
class Path:
    """The static half of a call: who takes part, and how their rows are arranged."""

    team: Team
    layout: RowLayout
    # The row collective, or "balance", that the call is part of. A failure is reported by that
    # name, and such a call never takes the low-latency algorithm.
    collective: str | None = None
    # Whether it is a hop after one on kernels, whose failure refuses the placements of only some
    # ranks.
    follows_kernels: bool = False
    must_fit: bool = False  # Whether it is a fault for a dispatch to drop a choice.
    traffic: Traffic | None = None  # In a hop, where the placement's shape would overstate it.
    # False where whatever made the rows reads no unused row of their cotangent.
    pads_cotangents: bool = True

    def for_cotangents(self) -> "Path":
        if not self.pads_cotangents:
            return self
        return dataclasses.replace(self, layout=dataclasses.replace(self.layout, zero_padding=True))

    def combines_bits(self, placement: Placement) -> bool:
        """Whether `combine` has nothing to add up, and so returns rows of any dtype untouched."""
        return self.collective is not None and placement.ranks.shape[1] == 1


@dataclasses.dataclass(frozen=True)
class Pattern:
    """How whole arrays move between ranks."""

    name: str  # "all_to_all", "put", "broadcast", or the last one's transpose, "reduce".
    pairs: tuple[tuple[int, int], ...] = ()
    root: int = 0
    part_of: str | None = None

    @property
    def collective(self) -> str:
        return self.part_of or ("broadcast" if self.name == "reduce" else self.name)


def local_experts(num_experts: int, ranks: int) -> int:
    return -(-num_experts // ranks)


def sum_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The dtype of weights, products and sums for rows of `dtype`."""
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)

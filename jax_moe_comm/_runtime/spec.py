"""A group's identity: its devices, axes and options."""

import dataclasses
import functools
import hashlib
import math
from typing import Any

import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jax_moe_comm._base import checks
from jax_moe_comm._base.compat import is_compile_only

TRANSPORT_NAMES = ("auto", "direct", "stream", "nvshmem", "xla")
# The SMs of a call that runs beside computation, unless the user says otherwise.
OVERLAP_SMS = 16
_MOST_IDS_SHOWN = 8


@dataclasses.dataclass(frozen=True)
class GroupSpec:
    mesh: Any
    axes: tuple[str, ...]
    transport: str
    num_sms: int | None
    timeout: float
    overlap: bool = False
    domain_size: int | None = None
    # Set in the spec of one hop of a group: its size, and how far apart its ranks are in the group.
    hop: tuple[int, int] | None = None

    @classmethod
    def checked(
        cls,
        mesh: Any,
        axis_name: Any,
        transport: Any,
        num_sms: Any,
        timeout: Any,
        overlap: Any,
        domain_size: Any,
    ) -> "GroupSpec":
        if not isinstance(mesh, Mesh | AbstractMesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, but got {type(mesh).__name__}")
        axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
        if not axes or not all(axes.count(axis) == 1 and axis in mesh.axis_names for axis in axes):
            raise ValueError(
                f"axis_name must be one of the mesh's axes {mesh.axis_names}, or a tuple of "
                f"distinct ones, but got {axis_name!r}"
            )
        if transport not in TRANSPORT_NAMES:
            raise ValueError(f"transport must be one of {TRANSPORT_NAMES}, but got {transport!r}")
        if num_sms is not None:
            num_sms = checks.integer("num_sms", num_sms, 1)
        if overlap := checks.boolean("overlap", overlap):
            num_sms = num_sms or OVERLAP_SMS
        timeout = checks.positive_number("timeout", timeout)
        if domain_size is not None:
            domain_size = checks.integer("domain_size", domain_size, 1)
        spec = cls(mesh, axes, transport, num_sms, timeout, overlap, domain_size)
        if spec.size > checks.MAX_RANKS:
            raise ValueError(
                f"axis_name may span at most {checks.MAX_RANKS} ranks, but {axis_name!r} spans "
                f"{spec.size}"
            )
        if spec.size % (domain_size or 1):
            raise ValueError(
                f"domain_size must divide the {spec.size} ranks of {axis_name!r}, but got "
                f"{domain_size}"
            )
        return spec

    def __str__(self) -> str:
        """Tells a user's groups apart, in the same words in every process."""
        ids = ", ".join(str(device.id) for device in self.devices[:_MOST_IDS_SHOWN])
        ids += ", ..." * (len(self.devices) > _MOST_IDS_SHOWN)
        names = "transport", "num_sms", "timeout", "overlap", "domain_size"
        options = [f"{name}={value!r}" for name in names if (value := getattr(self, name))]
        mesh = f"<mesh {dict(self.mesh.shape)} of devices {ids}>"
        return f"Group({mesh}, {self.axes}, {', '.join(options)})"

    def hop_within(self, domain_size: int, transport: str) -> "GroupSpec":
        return dataclasses.replace(self, transport=transport, hop=(domain_size, 1))

    def hop_between(self, domain_size: int, transport: str) -> "GroupSpec":
        hop = self.size // domain_size, domain_size
        return dataclasses.replace(self, transport=transport, hop=hop)

    @property
    def size(self) -> int:
        return self.hop[0] if self.hop else self.group_size

    @property
    def group_size(self) -> int:
        """The ranks of the whole group, also in the spec of one of its hops."""
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @property
    def stride(self) -> int:
        return self.hop[1] if self.hop else 0

    @property
    def devices(self) -> list[Any]:
        return list(self.mesh.devices.flat) if isinstance(self.mesh, Mesh) else []

    @property
    def local_devices(self) -> dict[int, Any]:
        """The devices that this process can run the group on, by their flat index in the mesh."""
        return {
            position: device
            for position, device in enumerate(self.devices)
            if not is_compile_only(device) and device.process_index == device.client.process_index()
        }

    @functools.cached_property
    def key(self) -> int:
        """The same in every process and every run, so programs hit the compilation cache."""
        return self._hash([device.id for device in self.devices])

    @property
    def abstract_key(self) -> int:
        """The key that a program has if it was traced with this group on an AbstractMesh."""
        return self._hash([])

    @property
    def connection_key(self) -> tuple[Any, int]:
        """Groups that agree in it have the same endpoints, whatever types their axes have."""
        return self.devices[0].client if self.devices else None, self.key

    def _hash(self, device_ids: list[int]) -> int:
        options = self.transport, self.num_sms, self.timeout, self.overlap, self.domain_size
        facts = device_ids, self.mesh.shape_tuple, self.axes, options, self.hop
        return int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:7])

    def teams(self) -> np.ndarray:
        """Flat mesh positions, by rank, with a row for each set of ranks that exchange rows."""
        by_hop = self._ordered_positions().reshape(-1, self.size, self.stride or 1)
        return by_hop.swapaxes(1, 2).reshape(-1, self.size)

    def ranks_in_group(self, position: int) -> list[int]:
        """What the whole group calls the ranks that `position` exchanges rows with."""
        (team,) = (team for team in self.teams().tolist() if position in team)
        return (np.argsort(self._ordered_positions())[team] % self.group_size).tolist()

    def first_rank_of(self, process: int) -> int:
        processes = [self.devices[position].process_index for position in self._ordered_positions()]
        return processes.index(process) % self.group_size

    def _ordered_positions(self) -> np.ndarray:
        positions = np.arange(self.mesh.size).reshape(self.mesh.axis_sizes)
        inner = [self.mesh.axis_names.index(axis) for axis in self.axes]
        return np.moveaxis(positions, inner, range(-len(inner), 0)).ravel()

"""The jobs that the layer gives to the axes of its mesh."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jax_moe_comm._base.compat import checks_vma
from jax_moe_comm._group import Group
from jax_moe_comm._parts.weights import EXPERTS, FSDP, TENSOR, Weight

Array = jax.Array
AxisNames = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class MeshAxes:
    group: Group
    data: AxisNames
    fsdp: AxisNames
    tensor: AxisNames  # One axis or none.

    @classmethod
    def checked(cls, group: Group, data_axes: Any, fsdp_axes: Any, tensor_axis: Any) -> "MeshAxes":
        others = tuple(axis for axis in group.mesh.axis_names if axis not in group.axis_names)
        data = _checked_names("data_axes", data_axes, others)
        fsdp = _checked_names("fsdp_axes", fsdp_axes, others)
        free = tuple(axis for axis in others if axis not in data + fsdp)
        if tensor_axis is not None and tensor_axis not in free:
            raise ValueError(
                "tensor_axis must be a mesh axis outside the group, data_axes and fsdp_axes, which "
                f"leaves {free}, but got {tensor_axis!r}"
            )
        # Devices that share the storage of weights would otherwise all do the same work.
        data += tuple(axis for axis in fsdp if axis not in data)
        return cls(group, data, fsdp, () if tensor_axis is None else (tensor_axis,))

    @property
    def batch(self) -> AxisNames:
        """The axes that tokens are split over."""
        return self.data + self.group.axis_names

    @property
    def all(self) -> AxisNames:
        return self.batch + self.tensor

    def size(self, axes: Iterable[str]) -> int:
        return math.prod(self.group.mesh.shape[axis] for axis in axes)

    def by_dim(self, weight: Weight) -> list[AxisNames]:
        """The mesh axes that each dimension of a weight is sharded over."""
        by_role = {EXPERTS: self.group.axis_names, FSDP: self.fsdp, TENSOR: self.tensor}
        return [by_role[role] if role else () for role in weight.roles or [None] * len(weight.dims)]

    def spec(self, weight: Weight) -> P:
        return spec_of(self.by_dim(weight)) if weight.roles else P()

    def users_spec(self, shape: tuple[int, ...]) -> P:
        """For an array of a user's experts. `fsdp` splits the first further dimension that fits."""
        dims = [self.group.axis_names]
        for size in shape[1:] if self.fsdp else ():
            if size % self.size(self.fsdp) == 0:
                return spec_of([*dims, self.fsdp])
            dims.append(())
        return spec_of(dims[:1])

    def are_manual(self) -> bool:
        """Whether the caller's `shard_map` has split all of these axes. It must be all or none."""
        current, own = jax.sharding.get_abstract_mesh(), self.group.mesh
        if current.manual_axes and current.shape_tuple != own.shape_tuple:
            raise ValueError(
                f"the layer must run on its group's mesh, of shape {dict(own.shape)}, but the "
                f"shard_map here has shape {dict(current.shape)}"
            )
        manual = tuple(axis for axis in self.all if axis in current.manual_axes)
        if manual and manual != self.all:
            raise ValueError(
                f"a shard_map around the layer must make all of its axes {self.all} manual, "
                f"or none of them, but this one has {manual}"
            )
        return bool(manual)

    def fit(self, value: Array, spec: P) -> Array:
        """`shard_map` moves its operands over Auto axes, but over Explicit ones they must fit."""
        mesh = self._mesh_here()
        if not mesh.explicit_axes:
            return value
        kept = [tuple(a for a in names_in(entry) if a in mesh.explicit_axes) for entry in spec]
        return jax.reshard(value, NamedSharding(mesh, spec_of(kept)))

    def shard_map(
        self, function: Any, in_specs: Any, out_specs: Any, check_vma: bool = True
    ) -> Any:
        """`jax.shard_map` over all axes that are not manual yet, for operands of any sharding."""
        mesh = self._mesh_here()
        if mesh.manual_axes and checks_vma():
            # Inside one with check_vma, JAX needs that here too. It then cannot lower what this
            # one would keep for the backward pass, so it keeps only its operands.
            function, check_vma = jax.checkpoint(function), True
        mapped = jax.shard_map(
            function,
            mesh=mesh,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
            check_vma=check_vma,
        )

        def fit_all(spec: P, tree: Any) -> Any:
            return jax.tree.map(lambda value: self.fit(value, spec), tree)

        return lambda *operands: mapped(*jax.tree.map(fit_all, in_specs, operands))

    def _mesh_here(self) -> Any:
        current = jax.sharding.get_abstract_mesh()
        return current if current.manual_axes else self.group.mesh

    def place(self, tree: Any, spec: P) -> Any:
        """Shards arrays over axes of either type."""
        return self.shard_map(lambda tree: tree, (spec,), spec)(tree)


def names_in(entry: Any) -> AxisNames:
    """The axes in one entry of a PartitionSpec."""
    return () if entry is None else tuple(entry) if isinstance(entry, tuple | list) else (entry,)


def spec_of(dims: Iterable[AxisNames]) -> P:
    return P(*(names[0] if len(names) == 1 else names or None for names in dims))


def _checked_names(name: str, value: Any, allowed: AxisNames) -> AxisNames:
    axes = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not all(axes.count(axis) == 1 and axis in allowed for axis in axes):
        raise ValueError(
            f"{name} must be distinct mesh axes outside the group, which are {allowed}, but got "
            f"{value!r}"
        )
    return axes

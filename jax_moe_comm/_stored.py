"""How `jax.export` and `flax.serialization` store a `Route` or a `Received`.

What a release has stored must open in every later one, and all code for that belongs here. So far
each format opens as it is, and tests/stored/ has files of each. That fixes the names below, the
fields of both classes, and the modules that pickles name: `_route`, `_plan`, `_quantized`,
`_collectives.splits`, and `nnx` for a layer's parts and statistics.
"""

import dataclasses
import json
import sys
from typing import Any, TypeVar

import jax

from jax_moe_comm._plan import Kind, Origin, RowLayout

Record = TypeVar("Record", bound=type)


class KnownToFlax(type):
    """The metaclass of a record. It registers the record with Flax just as Flax looks for it.

    Flax is optional and slow to import, and a program may import it after its last route was made.
    Flax finds a type's serializer in a dict, so hashing the type is the last chance to add one.
    """

    _is_registered = False

    def __hash__(cls) -> int:
        serialization = sys.modules.get("flax.serialization")
        if not cls._is_registered and hasattr(serialization, "register_serialization_state"):
            cls._is_registered = True
            _register_with_flax(serialization, cls)
        return type.__hash__(cls)


def exportable(record: Record) -> Record:
    """Registers a pytree dataclass whose only static field is `_layout`."""
    jax.export.register_pytree_node_serialization(
        record,
        serialized_name=f"jax_moe_comm.{record.__name__}",
        serialize_auxdata=_to_json,
        deserialize_auxdata=_from_json,
    )
    return record


def _to_json(static_fields: Any) -> bytes:
    (layout,) = static_fields
    return json.dumps(dataclasses.asdict(layout)).encode()


def _from_json(text: bytes) -> tuple[RowLayout]:
    fields = json.loads(text)
    fields |= {"kind": Kind(fields["kind"]), "shape": tuple(fields["shape"])}
    if origin := fields["origin"]:
        fields["origin"] = Origin(tuple(origin["axes"]), tuple(map(tuple, origin["mesh_shape"])))
    return (RowLayout(**fields),)


def _register_with_flax(serialization: Any, record: Any) -> None:
    """As with Flax's own dataclasses, a state dict holds the arrays, and the target the rest."""
    names = [name for name in record.__annotations__ if name != "_layout"]

    def to_state(value: Any) -> dict[str, Any]:
        return {name: serialization.to_state_dict(getattr(value, name)) for name in names}

    def from_state(target: Any, state: dict[str, Any]) -> Any:
        if set(state) != set(names):
            raise ValueError(
                f"the state of a {record.__name__} must have the keys {sorted(names)}, but has "
                f"{sorted(state)} at path {serialization.current_path()}"
            )
        restored = {
            name: serialization.from_state_dict(getattr(target, name), state[name], name=name)
            for name in names
        }
        return dataclasses.replace(target, **restored)

    serialization.register_serialization_state(record, to_state, from_state, override=True)

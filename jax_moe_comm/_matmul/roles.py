"""Custom calls whose handlers find their buffers by role, as ffi/xla/buffers.h describes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

Array = jax.Array
Like = jax.ShapeDtypeStruct
# For each role, a buffer, a list of them, or None. An array is an operand, and a `Like` stands for
# a result. One object is one buffer, however many roles it has.
Table = Mapping[Any, Any]


def call_by_roles(
    launch: Callable[..., Sequence[Array]],
    tables: Mapping[str, Table],
    first: Sequence[Any] = (),
    reserved: int = 0,
) -> Callable[[Any], Any]:
    """Calls `launch(operands, results, **attributes)`.

    Args:
      tables: each becomes the attributes `roles` and `places`, after its key as a prefix.
      first: buffers that come before all others, in this order.
      reserved: how many operands, and as many results, `launch` puts before those.

    Returns:
      A function that replaces each of the call's `Like`s in a pytree by that result.
    """
    pairs = {
        prefix: [(role, each) for role in table for each in jax.tree.leaves(table[role])]
        for prefix, table in tables.items()
    }
    buffers = [*first, *(each for own in pairs.values() for _, each in own)]
    operands = {id(each): each for each in buffers if not isinstance(each, Like)}
    results = {id(each): each for each in buffers if isinstance(each, Like)}
    places = [*[None] * reserved, *operands, *[None] * reserved, *results]
    attributes = {}
    for prefix, own in pairs.items():
        attributes[prefix + "roles"] = np.array([role for role, _ in own], np.int32)
        attributes[prefix + "places"] = np.array([places.index(id(x)) for _, x in own], np.int32)
    arrays = launch(list(operands.values()), list(results.values()), **attributes)

    def settled(leaf: Any) -> Any:
        return arrays[list(results).index(id(leaf))] if id(leaf) in results else leaf

    return lambda tree: jax.tree.map(settled, tree)

"""Which waits can never end, among more processes than the rigs have."""

import pytest

from jax_moe_comm._runtime import deadlocks


@pytest.mark.parametrize(
    ("meshes", "stuck"),
    [
        # The mesh that each process waits on, by its processes. A "-" is busy with something else.
        ("012 012 -", []),
        ("01 12 -", []),
        ("01 12 02", [0, 1, 2]),
        ("012 012 02", [0, 2]),
        ("01 123 123 03", [0, 1, 3]),
        ("01 12 123 -", []),  # Processes 1 and 2 are stuck, and have seen that for themselves.
    ],
)
def test_cycles(meshes, stuck):
    waits = [
        deadlocks.Wait(process, mesh, [*map(int, mesh)], "make a group", None)
        for process, mesh in enumerate(meshes.split())
        if mesh != "-"
    ]
    assert [wait.process for wait in deadlocks.cycle_from(waits[0], waits)] == stuck

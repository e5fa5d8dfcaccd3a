"""Loops around XLA's collectives, for as many rounds as a routing needs.

XLA's CPU runtime starts a program's collectives in one order on all devices. But it takes a loop to
have started once its first operation has, and lets the next collective run beside the rest of it.
Devices then meet in different collectives, and hang or overwrite each other's memory. So on CPUs
every round that could be needed is written out. On GPUs and TPUs, one thread issues a loop's
collectives and those after it in order.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm._plan import Team

Array = jax.Array
State = TypeVar("State")


def repeat(
    run_round: Callable[[Array, State], State], state: State, rounds: range, needed: Array
) -> State:
    """Applies `run_round(index, state)` for those of `rounds` that are below `needed`.

    All ranks must agree on `needed`. A round from there on must leave the state as it is.
    """
    run_round = jax.jit(run_round)  # Then it is traced once, however often it is written out.

    def in_a_loop(state: State) -> State:
        return lax.fori_loop(jnp.int32(rounds.start), needed, run_round, state)

    def written_out(state: State) -> State:
        for index in rounds:
            carry = jnp.int32(index), state
            state = run_round(*(_barrier(carry, needed) if index else carry))
        return state

    return lax.platform_dependent(state, cpu=written_out, default=in_a_loop)


def map_calls(team: Team, call: Callable[[Any], Any], operands: Any) -> Any:
    """`lax.map` of a function with collectives. Its derivatives must be loops of the same kind, so
    this cannot leave the choice to the lowering."""
    return lax.scan(lambda _, own: ((), call(own)), (), operands, unroll=team.is_on_cpus)[1]


def _barrier(carry: tuple[Array, State], needed: Array) -> tuple[Array, State]:
    """Returns a round's index and the state, once the state is complete and in memory.

    Without it XLA would hold the buffers of all rounds at once. Its CPU compiler drops optimization
    barriers too early to prevent that, but it cannot see through a loop that never runs.
    """

    def spoil(carry: tuple[Array, State]) -> tuple[Array, State]:
        return carry[0] + 1, jax.tree.map(jnp.flip, carry[1])

    return lax.while_loop(lambda carry: carry[0] < -needed, spoil, carry)

"""What a call of the layer reports about its routing."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_moe_comm._base.indexing import count
from jax_moe_comm._base.sharding import vary
from jax_moe_comm._layer.mesh import MeshAxes
from jax_moe_comm._layer.usage import Usage
from jax_moe_comm._ops.names import name_route
from jax_moe_comm._parts.routers import Choices

Array = jax.Array


class Stats(NamedTuple):
    """How one call routed the unmasked tokens of the whole batch.

    Attributes:
      balance_loss: a float32 scalar. `num_experts` times the sum over experts of their share of the
        choices times their mean router probability. It is 1 when routing is even.
      expert_load: `[num_experts]`, the choices of each expert, before drops. A router's identity
        experts follow the others, here and in the balance loss.
      dropped: a scalar, the choices that reached no expert.
    """

    balance_loss: Array
    expert_load: Array
    dropped: Array


# Stored programs know this class and the next by these names.
jax.export.register_namedtuple_serialization(Stats, serialized_name="jax_moe_comm.nnx.Stats")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Details:
    """Further statistics of a call, which it returns when asked to.

    Attributes:
      z_loss: a float32 scalar, the mean over tokens of the squared log-sum-exp of their logits.
        None with a router of your own.
      rank_rows: the rows that each device's experts got, in the order of the batch's mesh axes.
      expert_ids: `[batch, ..., k]` int32, each token's choices, or -1 for padding. Pass them to a
        later call to replay them.
      probabilities: `[batch, ..., E]` float32, the router's for each token, or 0 for padding.
    """

    z_loss: Array | None
    rank_rows: Array
    # A call always gives these. The defaults serve what release 0.1.0 stored without them.
    expert_ids: Any = None
    probabilities: Any = None


jax.export.register_pytree_node_serialization(
    Details,
    serialized_name="jax_moe_comm.nnx.Details",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
    from_children=lambda _, children: Details(*children),
)


def summarize(
    axes: MeshAxes, choices: Choices, is_real: Array, usage: Usage, identity_experts: int
) -> tuple[Stats, Details]:
    """On each device. A program that uses no statistic keeps none of these sums."""
    if axes.tensor:  # The counts are equal along the axis, which JAX cannot know.
        usage = lax.pmax(usage, axes.tensor)

    def total(own: Array) -> Array:
        # Under the layer's checkpoint, the name spares the backward pass this collective.
        return name_route(lax.psum(vary(own, axes.batch), axes.batch))

    # Every rank knows the load of its whole group, so only the first reports it.
    load = total(jnp.where(lax.axis_index(axes.group.axis_names) == 0, usage.expert_load, 0))
    if identity_experts:
        own = count(choices.expert_ids - len(load), identity_experts)
        load = jnp.concatenate([load, total(own)])
    tokens = jnp.maximum(total(is_real.sum(dtype=jnp.float32)), 1)
    probabilities = jnp.where(is_real[:, None], choices.probabilities, 0)
    shares = load.astype(jnp.float32)
    shares /= jnp.maximum(shares.sum(), 1)
    balance_loss = len(shares) * (shares * total(probabilities.sum(0))).sum() / tokens
    z_loss = None
    if choices.logits is not None:
        log_sums = jnp.where(is_real, jax.nn.logsumexp(choices.logits, 1), 0)
        z_loss = total(jnp.square(log_sums).sum()) / tokens
    details = Details(z_loss, usage.rows, choices.expert_ids, probabilities)
    return Stats(balance_loss, load, total(usage.dropped[0])), details

"""The public face of a group of ranks."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

import jax
from jax.sharding import AbstractMesh, Mesh

from jax_moe_comm._base import checks
from jax_moe_comm._base.errors import CommError
from jax_moe_comm._collectives import indexed, ragged, slots, whole
from jax_moe_comm._collectives import splits as by_splits
from jax_moe_comm._collectives.splits import Received
from jax_moe_comm._layouts import Layout, Ragged
from jax_moe_comm._ops import balance, dispatch, redispatch_and_combine
from jax_moe_comm._plan import Team
from jax_moe_comm._route import Route
from jax_moe_comm._runtime import devices
from jax_moe_comm._runtime.selection import join
from jax_moe_comm._runtime.spec import GroupSpec
from jax_moe_comm._runtime.waits import WaitStats

Call = TypeVar("Call", bound=Callable[..., Any])

_RAGGED = Ragged()

# By id, since equal groups are closed one by one.
_open_groups: "weakref.WeakValueDictionary[int, Group]" = weakref.WeakValueDictionary()
# The `xla` groups whose calls JAX may have cached, by key.
_traced_keys: set[int] = set()


def _named(call: Call) -> Call:
    """Shows a call's operations under its name in the JAX profiler."""
    return jax.named_call(call, name=f"moe_{call.__name__}")


class Group:
    """The ranks along some axes of a mesh, among which tokens go to their experts and back.

    Make it in every process of the mesh. It connects its ranks at once, also under `jit`. Its calls
    go inside a `shard_map` over that mesh, and every rank makes the same ones.

    In the row collectives, a negative split, a run past the end of an array, an index out of range,
    or counts that the two sides disagree on are faulty indices. They give NaN floats and extreme
    integers, in derivatives too. On CUDA kernels they fail the group.

    With R ranks and L = ceil(num_experts / R), expert `e` is local expert `e % L` of rank `e // L`.

    Args:
      mesh: the mesh. An abstract or compile-only one gives a group that can only be lowered.
      axis_name: a mesh axis or a tuple of them. Each position on the other axes is a group of its
        own.
      transport: "direct" or "stream" for CUDA kernels on one host, "nvshmem" for kernels across
        hosts, or "xla" for `jax.lax` collectives. "auto" takes the first of "direct", "stream"
        and "xla" that can run. With several domains, "direct" and "stream" name the hop within a
        domain and "nvshmem" the hop between domains, which otherwise takes "xla".
      num_sms: the most SMs that a call may use on each GPU. None means all of them, or with
        `overlap` a few.
      timeout: how many seconds a kernel waits for another rank. A call that fails
        returns NaN rows and zero counts, `check` says why, and later programs raise.
      overlap: whether calls may run beside independent computation. They still run one after
        another among themselves, and give the same bits. It has no effect on "xla".
      domain_size: each run of so many consecutive ranks shares a fast link. A token then crosses to
        another domain once each way. Rows and routes are those of a flat group, and sums may round
        differently. With None, "auto" finds the domains from the hosts and NVLink fabrics.

    Raises:
      CommError: if the transport that was named cannot work here.
    """

    _is_unpickled = False
    _viewed: "Group | None" = None

    def __init__(
        self,
        mesh: Mesh | AbstractMesh,
        axis_name: str | tuple[str, ...],
        *,
        transport: str = "auto",
        num_sms: int | None = None,
        timeout: float = 300.0,
        overlap: bool = False,
        domain_size: int | None = None,
    ) -> None:
        self._spec = GroupSpec.checked(
            mesh, axis_name, transport, num_sms, timeout, overlap, domain_size
        )
        self._team, self._connection = join(self._spec)
        _open_groups[id(self)] = self

    @property
    def mesh(self) -> Mesh | AbstractMesh:
        """The mesh that the group was made from."""
        return self._spec.mesh

    @property
    def axis_names(self) -> tuple[str, ...]:
        """The mesh axes that the group spans, always as a tuple."""
        return self._spec.axes

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._team.size

    @property
    def transports(self) -> tuple[str, ...]:
        """The names of the transports in use. Two are the hops within and between domains."""
        return tuple(hop.transport for hop in self._team.hops or [self._team])

    @_named
    def dispatch(
        self,
        x: Any,
        expert_ids: jax.Array,
        *,
        num_experts: int,
        layout: Layout = _RAGGED,
        wire: Any = None,
        dequantize: bool = True,
    ) -> tuple[Any, Route]:
        """Sends each token to the experts that it chose.

        For example, with two ranks, four experts and `Ragged(4)`:

            rank  x       expert_ids         rows          route.group_sizes
            0     [a, b]  [[0, 3], [1, 0]]   [a, b, b, c]  [2, 2]
            1     [c, d]  [[2, 1], [3, -1]]  [c, a, d, 0]  [1, 2]

        Args:
          x: a pytree of arrays `[T, ...]` of any dtype.
          expert_ids: `[T, k]` integers. A negative id is an empty choice. An id of `num_experts`
            or more is skipped, and counted in `route.invalid`.
          num_experts: the number of experts in the whole group.
          layout: how this rank's received rows are arranged.
          wire: None, "fp8" or "nvfp4", or a pytree prefix of those for `x`. Float rows travel
            quantised and arrive in their own dtype. Derivatives are not quantised.
          dequantize: if False, each leaf on the "fp8" wire arrives as a `Quantized`, ready for an
            fp8 matmul. That serves inference, and cannot be differentiated.

        Returns:
          The rows for this rank's experts, with the structure of `x`, and the route they took.
        """
        team = self._team_for("dispatch")
        return dispatch.dispatch(team, x, expert_ids, num_experts, layout, wire, dequantize)

    @_named
    def redispatch(
        self, x: Any, route: Route, weights: jax.Array | None = None, *, wire: Any = None
    ) -> Any:
        """Sends other data along the route of an earlier dispatch.

        Args:
          x: a pytree of arrays `[T, ...]`.
          route: from `dispatch`.
          weights: `[T, k]` floats. The row of choice `j` of token `t` is `weights[t, j] * x[t]`,
            which makes this call the transpose of `combine`.
          wire: as for `dispatch`. Rows are quantised before they are weighted.

        Returns:
          Rows laid out like those of the dispatch, with the structure of `x`.
        """
        return redispatch_and_combine.redispatch(
            self._team_for("redispatch"), x, route, weights, wire
        )

    @_named
    def combine(
        self,
        y: jax.Array,
        route: Route,
        weights: jax.Array | None = None,
        *,
        wire: str | None = None,
    ) -> jax.Array:
        """Brings the experts' results back, and adds up each token's.

        Each rank's terms are added in order of choice in float32 (float64 for float64) and rounded
        to the dtype of `y`. Those are added in order of rank, and rounded again. With several
        domains, each domain's sum is rounded too, and only that travels on the wire.

        Args:
          y: a float array with the leading dimensions of the dispatched rows. Unused rows are
            never read.
          route: from `dispatch`.
          weights: `[T, k]` floats, or None for ones. `PerRank` takes none.
          wire: None, "fp8" or "nvfp4": how each rank's sum for a token travels.

        Returns:
          `[T, ...]`: the sum over token `t`'s kept choices `j` of `weights[t, j]` times their rows.
        """
        return redispatch_and_combine.combine(self._team_for("combine"), y, route, weights, wire)

    @_named
    def all_to_all_v(self, x: Any, splits: jax.Array, *, capacity: int) -> tuple[Any, Received]:
        """Sends consecutive runs of rows to ranks 0 to R - 1, where they arrive packed by source.

        Args:
          x: a pytree of arrays `[T, ...]` of any dtype.
          splits: `[R]`, the rows for each rank. Rows after the last run stay behind.
          capacity: the number of rows of the result. Those that would land past it are dropped.

        Returns:
          Arrays `[capacity, ...]` with the structure of `x`, whose unused rows are zero, and a
          record of what arrived.
        """
        return by_splits.all_to_all_v(self._team_for("all_to_all_v"), x, splits, capacity)

    @_named
    def all_to_all_v_2d(
        self, x: Any, splits: jax.Array, *, capacity: int, align: int = 1, pad_empty: bool = False
    ) -> tuple[Any, Received]:
        """Sends runs of rows to experts, where they arrive by (local expert, source rank).

        For example, with two ranks of two experts, `capacity=6` and `align=2`:

            rank  x          splits            out                 received.offsets
            0     [a, b, c]  [[1, 1], [0, 1]]  [a, 0, b, d, e, 0]  [[0, 1], [2, 3]]
            1     [d, e, f]  [[0, 2], [1, 0]]  [f, 0, c, 0, 0, 0]  [[0, 0], [2, 3]]

        Args:
          x: a pytree of arrays `[T, ...]` of any dtype.
          splits: `[R, L]`, the lengths of consecutive runs for each rank's local experts.
          capacity: the number of rows of the result. Those that would land past it are dropped.
          align: each expert's group is padded with zero rows to a multiple of this.
          pad_empty: whether an expert with no rows gets `align` rows instead of none.

        Returns:
          As for `all_to_all_v`, with `[L, R]` splits and offsets.
        """
        team = self._team_for("all_to_all_v_2d")
        return by_splits.all_to_all_v_2d(team, x, splits, capacity, align, pad_empty)

    @_named
    def all_to_all_v_2d_inverse(self, y: Any, received: Received, *, capacity: int) -> Any:
        """Sends rows back to the ranks and the places that they came from.

        Args:
          y: a pytree of arrays of any dtype, laid out like the rows that arrived.
          received: from `all_to_all_v_2d` or `all_to_all_v`.
          capacity: the number of rows of the result.

        Returns:
          Arrays `[capacity, ...]`. Rows that were not sent, or were dropped, are zero.
        """
        team = self._team_for("all_to_all_v_2d_inverse")
        return by_splits.inverse(team, y, received, capacity)

    @_named
    def all_to_all_indexed(
        self,
        x: Any,
        send_indices: jax.Array,
        send_counts: jax.Array,
        recv_indices: jax.Array,
        recv_counts: jax.Array,
        *,
        capacity: int,
        wire: Any = None,
    ) -> Any:
        """Sends chosen rows to chosen places on other ranks.

        The rows `x[send_indices]`, grouped by destination, land at `out[recv_indices]`, grouped by
        source. Entries past the sums of the counts are ignored.

        Args:
          x: a pytree of arrays `[T, ...]` of any dtype.
          send_indices: rows of `x`. They may repeat.
          send_counts: `[R]`, how many of them go to each rank.
          recv_indices: rows of the result. They must not repeat.
          recv_counts: `[R]`, how many of them come from each rank.
          capacity: the number of rows of the result.
          wire: as for `dispatch`.

        Returns:
          Arrays `[capacity, ...]` with the structure of `x`. Unused rows are zero.
        """
        team = self._team_for("all_to_all_indexed")
        send, receive = (send_indices, send_counts), (recv_indices, recv_counts)
        return indexed.all_to_all_indexed(team, x, send, receive, capacity, wire)

    @_named
    def ragged_all_to_all(
        self,
        operand: jax.Array,
        output: jax.Array,
        input_offsets: jax.Array,
        send_sizes: jax.Array,
        output_offsets: jax.Array,
        recv_sizes: jax.Array,
        *,
        axis_index_groups: Iterable[Iterable[int]] | None = None,
    ) -> jax.Array:
        """`jax.lax.ragged_all_to_all` over the group, on any platform.

        Slices of `operand` may overlap, and their gradients add up. Those of `output` must not.

        Args:
          operand: `[N, ...]` of any dtype.
          output: `[M, ...]`, which gives the rows that nothing is written to.
          input_offsets: `[K]`, where each slice starts in `operand`. Each rank in turn gets K / R.
          send_sizes: `[K]`, the rows of each slice.
          output_offsets: `[K]`, where each slice lands on the rank that it goes to.
          recv_sizes: `[K]`, the rows of each slice that comes here, by source.
          axis_index_groups: lists of equal length that hold each rank once. A rank then exchanges
            only with those in its list, in that order, and R above is the list's length.

        Returns:
          `output` with the slices that arrived.
        """
        lists = {
            "input_offsets": input_offsets,
            "send_sizes": send_sizes,
            "output_offsets": output_offsets,
            "recv_sizes": recv_sizes,
        }
        team = self._team_for("ragged_all_to_all")
        return ragged.ragged_all_to_all(team, operand, output, lists, axis_index_groups)

    @_named
    def all_to_all(self, x: Any) -> Any:
        """`jax.lax.all_to_all(x, axis_name, 0, 0, tiled=True)`, for each array of a pytree."""
        return whole.all_to_all(self._team_for("all_to_all"), x)

    @_named
    def broadcast(self, x: Any, root: int = 0) -> Any:
        """The pytree `x` of rank `root`, on every rank. Its type is invariant, like `psum`'s."""
        return whole.broadcast(self._team_for("broadcast"), x, root)

    @_named
    def put(self, x: Any, perm: Iterable[tuple[int, int]]) -> Any:
        """`jax.lax.ppermute(x, axis_name, perm)`: a rank that is no destination gets zeros."""
        return whole.put(self._team_for("put"), x, perm)

    @_named
    def balance(
        self, expert_ids: jax.Array, *, num_experts: int, spare_slots: int | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Evens out the ranks' rows in this step: light ranks borrow the experts of heavy ones.

        Each rank has L + S slots: its own experts, and then S spare ones. For example, with two
        ranks and two experts, so that rank 1 has slots 2 and 3:

            rank  expert_ids  slot_ids    spare_experts
            0     [[0], [0]]  [[0], [0]]  [-1, 0]
            1     [[0], [1]]  [[3], [2]]  [-1, 0]

        Args:
          expert_ids: `[T, k]` integers, as for `dispatch`.
          num_experts: the number of experts in the whole group.
          spare_slots: S. With the default, L, no rank gets more than ceil(valid choices / R) rows,
            so `Ragged(capacity_factor=1)` drops nothing. With fewer, it does what it can.

        Returns:
          `[T, k]` ids for `dispatch(..., num_experts=R * (L + S))`, in which empty and invalid
          choices stay so. And `[R * S]`, alike on all ranks, for `move_experts`: the expert in each
          spare slot, or -1.
        """
        return balance.balance(self._team_for("balance"), expert_ids, num_experts, spare_slots)[:2]

    @_named
    def slot_ids(self, expert_ids: jax.Array, slot_experts: jax.Array) -> jax.Array:
        """Gives each choice one of its expert's slots, the same in every run.

        Args:
          expert_ids: integers of any shape.
          slot_experts: `[num_slots]`, from `plan_slots` and alike on all ranks.

        Returns:
          Ids for `dispatch(..., num_experts=num_slots)`. Empty and invalid choices stay so.
        """
        return slots.slot_ids(self._team_for("slot_ids"), expert_ids, slot_experts)

    @_named
    def move_experts(
        self, weights: Any, slot_experts: jax.Array, old_slot_experts: jax.Array | None = None
    ) -> Any:
        """Copies experts' weights to their slots. The gradients of an expert's copies add up.

        Args:
          weights: a pytree of arrays `[this rank's old slots, ...]`.
          slot_experts: `[num_slots]`, from `plan_slots` and alike on all ranks.
          old_slot_experts: the plan that `weights` follow now. None means expert `e` in slot `e`.

        Returns:
          Arrays `[num_slots / R, ...]` with the structure of `weights`. A slot with a negative
          expert is empty, and gets zeros. An expert that no old slot holds is a faulty index.
        """
        team = self._team_for("move_experts")
        return slots.move_experts(team, weights, slot_experts, old_slot_experts)

    def check(self) -> None:
        """Waits for this process's queued work, and raises `CommError` if the group has failed."""
        self._require_open()
        if self._connection:
            self._connection.check()
        else:
            devices.drain(self._spec.local_devices.values())

    def stats(self) -> dict[int, WaitStats]:
        """Who waits for whom. It waits for no device, so it also answers while a call is stuck.

        Returns:
          For each of this process's devices, by its index in `mesh.devices.flat`: `calls`, the
          exchanges that it has finished, and `waited`, `[R]`, the seconds that it has waited for
          each rank. Both count from the last `reset`. It is empty where no CUDA kernel exchanges.
        """
        self._require_open()
        return self._connection.stats() if self._connection else {}

    def set_timeout(self, seconds: float) -> None:
        """Changes how long this process's kernels wait for a rank, in compiled programs too.

        It holds for calls that are waiting already, for equal groups, and after a `reset`.
        """
        seconds = checks.positive_number("seconds", seconds)
        self._require_open()
        if self._connection:
            self._connection.set_timeout(seconds)

    def reset(self) -> None:
        """Makes a failed group work again, compiled programs included. Every process calls it."""
        self._require_open()
        if self._connection:
            self._connection.reset()

    def close(self) -> None:
        """Ends the group in this process, once no equal group is open. Peers' next calls fail."""
        was_open = _open_groups.pop(id(self), None) is not None
        others = [
            (group._spec.connection_key, group._team) for group in list(_open_groups.values())
        ]
        if not was_open or (self._spec.connection_key, self._team) in others:
            return
        if self._connection:
            self._connection.close()
        elif self._team.key in _traced_keys:
            # A closed group must refuse its calls. But a program of XLA's own collectives cannot
            # ask whether its group is open without a call to the host in every run, so only tracing
            # does. JAX neither says which jitted functions have traced a call, nor lets a cache
            # entry depend on an object, so all of them have to be traced again.
            _traced_keys.discard(self._team.key)
            jax.clear_caches()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Group) and (self._spec, self._team) == (other._spec, other._team)

    def __hash__(self) -> int:
        return hash(self._spec)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A connection holds this process's memory and peers, and so stays behind."""
        return vars(self) | {"_connection": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _is_unpickled=True)

    def __repr__(self) -> str:
        facts = f"axes={self._spec.axes}, size={self.size}, transports={self.transports}"
        hops = self._team.hops
        return f"Group({facts}, domain_size={hops.inner.size})" if hops else f"Group({facts})"

    def _require_open(self) -> None:
        if self._is_unpickled:
            raise CommError(
                "the group was unpickled, which does not connect it to its ranks: make it anew "
                "with Group(mesh, axis_name) in every process"
            )
        if id(self._viewed or self) not in _open_groups:
            raise CommError("the group is closed")

    def _for_router(self, top_groups: int, num_groups: int) -> "Group":
        """A view of the group whose calls size their buffers for tokens that choose so."""
        if not self._team.hops:
            return self
        view = object.__new__(Group)
        team = dataclasses.replace(self._team, top_groups=top_groups, num_groups=num_groups)
        vars(view).update(vars(self), _team=team, _viewed=self._viewed or self)
        return view

    def _team_for(self, call: str) -> Team:
        self._require_open()
        current, own = jax.sharding.get_abstract_mesh(), self._spec.mesh
        if not set(self._spec.axes) <= set(current.manual_axes):
            raise ValueError(
                f"{call} must be called inside a shard_map over the group's axes "
                f"{self._spec.axes}, but the manual axes here are {current.manual_axes}"
            )
        if current.shape_tuple != own.shape_tuple:
            raise ValueError(
                f"{call} must run on the group's mesh, of shape {dict(own.shape)}, but the mesh "
                f"here has shape {dict(current.shape)}"
            )
        if not self._team.has_kernels and isinstance(own, Mesh):
            _traced_keys.add(self._team.key)
        return self._team

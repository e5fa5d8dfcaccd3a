"""The ways in which a rank's received rows can be arranged."""

import dataclasses
import fractions
import math

from jax_moe_comm._base import checks
from jax_moe_comm._plan import Kind, RowLayout, local_experts


@dataclasses.dataclass(frozen=True)
class Ragged:
    """Rows of shape `[capacity, ...]`, one per choice, grouped by expert as `ragged_dot` wants.

    Rows are ordered by (local expert, source rank, token, choice). A choice whose position would
    be `capacity` or more is dropped, so a rank's last experts lose first.

    Args:
      capacity: the number of rows, a multiple of `align`.
      capacity_factor: instead of `capacity`, room for `ceil(capacity_factor * T * k)` rows plus
        the worst padding. With neither, nothing is dropped. There is room for any routing in which
        a token's ids are distinct, and repeats that overflow it are faulty indices.
      align: each expert's group is padded with zero rows to a multiple of this.
      pad_empty: whether an expert with no tokens gets `align` rows instead of none.
      zero_padding: if False, the rows after the last group are left unspecified.
    """

    capacity: int | None = None
    _: dataclasses.KW_ONLY
    capacity_factor: float | None = None
    align: int = 1
    pad_empty: bool = False
    zero_padding: bool = True

    def __post_init__(self) -> None:
        _check_fields(self)
        if self.capacity is not None and self.capacity % self.align:
            raise ValueError(
                f"capacity must be a multiple of align={self.align}, but got {self.capacity}"
            )

    def _resolve(self, ranks: int, tokens: int, top_k: int, num_experts: int) -> RowLayout:
        groups, align = local_experts(num_experts, ranks), self.align
        capacity = self.capacity
        if capacity is None:
            if self.capacity_factor is None:
                choices = ranks * tokens * min(top_k, groups)
            else:
                choices = math.ceil(self.capacity_factor * tokens * top_k)
            worst_padding = groups * (align if self.pad_empty else align - 1)
            capacity = -(-(choices + worst_padding) // align) * align
        return RowLayout(Kind.RAGGED, (capacity,), groups, self.zero_padding, align, self.pad_empty)


@dataclasses.dataclass(frozen=True)
class PerExpert:
    """Rows of shape `[local experts, capacity, ...]`, ready for a batched matmul.

    Each expert's rows are ordered by (source rank, token, choice). Those past `capacity` are
    dropped.

    Args:
      capacity: the number of rows per expert.
      capacity_factor: instead of `capacity`, `ceil(capacity_factor * R * T * k / num_experts)`
        rows per expert. With neither, `R * T`, and repeated ids that overflow it are faulty
        indices.
      zero_padding: if False, unused rows are left unspecified.
    """

    capacity: int | None = None
    _: dataclasses.KW_ONLY
    capacity_factor: float | None = None
    zero_padding: bool = True

    def __post_init__(self) -> None:
        _check_fields(self)

    def _resolve(self, ranks: int, tokens: int, top_k: int, num_experts: int) -> RowLayout:
        if self.capacity is not None:
            capacity = self.capacity
        elif self.capacity_factor is not None:
            capacity = math.ceil(self.capacity_factor * ranks * tokens * top_k / num_experts)
        else:
            capacity = ranks * tokens
        groups = local_experts(num_experts, ranks)
        return RowLayout(Kind.PER_EXPERT, (groups, capacity), groups, self.zero_padding)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PerRank:
    """Rows of shape `[R, T, ...]`: from each rank, its tokens that chose any expert here.

    Each token comes once, in order, and nothing is dropped. `Route.expert_ids` says which local
    experts it chose. `combine` takes no weights in this layout: send them as a payload.

    Args:
      zero_padding: if False, unused rows are left unspecified.
    """

    zero_padding: bool = True

    def __post_init__(self) -> None:
        _check_fields(self)

    def _resolve(self, ranks: int, tokens: int, top_k: int, num_experts: int) -> RowLayout:
        return RowLayout(Kind.PER_RANK, (ranks, tokens), ranks, self.zero_padding)


Layout = Ragged | PerExpert | PerRank


def resolve(layout: Layout, ranks: int, tokens: int, top_k: int, num_experts: int) -> RowLayout:
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be Ragged(), PerExpert() or PerRank(), but got {layout!r}")
    resolved = layout._resolve(ranks, tokens, top_k, num_experts)
    rows = max(resolved.rows, resolved.groups * resolved.align)
    if rows > checks.MAX_ROWS:
        raise ValueError(f"layout may have at most {checks.MAX_ROWS} rows, but {layout} has {rows}")
    return resolved


def must_fit(layout: Layout) -> bool:
    """Whether the user has stated no capacity. Only repeated ids can then overflow the layout."""
    return isinstance(layout, PerRank) or (layout.capacity, layout.capacity_factor) == (None, None)


def _check_fields(layout: Layout) -> None:
    """Checks each field that the layout has, and stores it as a Python number or bool."""
    fields = vars(layout)  # The dataclass is frozen, so its attributes cannot be assigned.
    for name in ("pad_empty", "zero_padding"):
        if name in fields:
            fields[name] = checks.boolean(name, fields[name])
    if "align" in fields:
        fields["align"] = checks.integer("align", fields["align"], 1, checks.MAX_ROWS)
    capacity, factor = fields.get("capacity"), fields.get("capacity_factor")
    if capacity is not None:
        fields["capacity"] = checks.integer("capacity", capacity, 0, checks.MAX_ROWS)
    if factor is not None:
        as_float = checks.positive_number("capacity_factor", factor)
        # Python's exact numbers stay exact, since a rounded factor can give a row more.
        is_exact = isinstance(factor, int | fractions.Fraction)
        fields["capacity_factor"] = factor if is_exact else as_float
    if capacity is not None and factor is not None:
        raise ValueError(
            f"give capacity or capacity_factor, but not both: got {capacity} and {factor}"
        )

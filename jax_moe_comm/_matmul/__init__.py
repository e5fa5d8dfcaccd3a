"""Grouped matrix multiplication. `product.py` says what is computed, and `selection.py` by what."""

from jax_moe_comm._matmul.calls import grouped_matmul
from jax_moe_comm._matmul.selection import describe

__all__ = ["describe", "grouped_matmul"]

"""How the kernels see a matrix of rows."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_moe_comm._base import constants
from jax_moe_comm._base.bits import from_bits, is_packed, poison_bits, to_bits
from jax_moe_comm._base.wires import FP8_KEPT, WIRES, Wire

Array = jax.Array

FLOAT_TYPES = [jnp.dtype(float_type.name.lower()) for float_type in constants.FloatType]


@dataclasses.dataclass(frozen=True)
class Rows:
    """A matrix in a dtype that the kernels have, and the way back to the caller's."""

    data: Array
    dtype: np.dtype
    wire: Wire
    is_words: bool = False

    @classmethod
    def of(cls, matrix: Array, wire: Wire, *, computes: bool) -> "Rows":
        data = matrix
        if (computes or wire) and matrix.dtype not in FLOAT_TYPES:
            data = matrix.astype(jnp.float32)
        elif is_packed(matrix.dtype):
            data = to_bits(matrix)
        return cls(data, matrix.dtype, wire)

    @classmethod
    def as_words(cls, matrix: Array) -> "Rows":
        """Rows of any dtype, padded so that the kernels can take their bits for float32."""
        padding = -matrix.shape[1] % max(32 // jax.dtypes.itemsize_bits(matrix.dtype), 1)
        padded = jnp.pad(matrix, ((0, 0), (0, padding))) if padding else matrix
        return dataclasses.replace(cls.of(padded, None, computes=False), is_words=True)

    @property
    def row_bytes(self) -> int:
        return self.data.shape[1] * self.data.dtype.itemsize

    @property
    def packed_row_bytes(self) -> int:
        """The scratch memory that a quantised row takes, or 0 if the rows need none."""
        return 0 if self.wire in (None, FP8_KEPT) else constants.packed_room(self.data.shape[1])

    def format(self) -> list[int]:
        """RowFormat in ffi/xla/frame.h."""
        dtype = self.data.dtype
        taken_as = jnp.dtype(jnp.float32) if self.is_words else dtype
        float_type = FLOAT_TYPES.index(taken_as) if taken_as in FLOAT_TYPES else 0
        wire = constants.KEPT_FP8 if self.wire == FP8_KEPT else WIRES.index(self.wire)
        if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1:
            poison = np.array(-1, np.int64)  # It is a NaN as fp8 codes and as their scales too.
        else:
            poison = poison_bits(self.dtype if self._is_bits(self.data) else dtype)
        eight_bytes = np.full(8 // poison.itemsize, poison).view(np.int64).item()
        return [self.row_bytes, eight_bytes, float_type, wire]

    def result(self, rows: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, self.data.shape[1]), self.data.dtype)

    def restore(self, result: Array) -> Array:
        return from_bits(result, self.dtype) if self._is_bits(result) else result.astype(self.dtype)

    def _is_bits(self, matrix: Array) -> bool:
        return is_packed(self.dtype) and matrix.dtype == jnp.uint8

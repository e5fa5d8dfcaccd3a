"""The implementation for Blackwell GPUs: JAX's own kernel wherever it applies."""

import jax

from jax_moe_comm._base.compat import blackwell_ragged_dot
from jax_moe_comm._matmul.product import Product
from jax_moe_comm._matmul.ragged_dot import multiply_by_member
from jax_moe_comm._matmul.tile_loop import TileLoop

Array = jax.Array

_CLUSTER_TILE = 256


class Blackwell(TileLoop):
    """JAX has no kernel for the gradient of the weights, which therefore takes the loop."""

    def multiply(
        self, product: Product, sizes: Array, rows: list[Array], weights: list[list[Array]]
    ) -> Array:
        if any(size % _CLUSTER_TILE for size in product.shapes(product.result)[0]):
            return super().multiply(product, sizes, rows, weights)
        return multiply_by_member(blackwell_ragged_dot, product, sizes, rows, weights)

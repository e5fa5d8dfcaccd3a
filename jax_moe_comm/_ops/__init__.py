"""The operations that experts' tokens take: a file for each, from its checks to its derivatives.

Each binds a primitive, which `primitive.py` lowers to a transport. A primitive's operands are
matrices that all vary over the same axes. `x` has a row for each token, `y` has a row for each
received row, and weights are `[T, k]`.
"""

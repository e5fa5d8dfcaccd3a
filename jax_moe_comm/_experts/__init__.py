"""The built-in experts on one rank, from the tokens that it holds to each token's weighted sum.

`passes.py` has the forward and backward pass, in terms of the steps of `steps.py`. Those are CUDA
kernels in `kernels.py`, and differentiable JAX in `portable.py`. The steps may also move the tokens
between ranks, by the calls of `exchanges.py`, or hidden behind the matmuls in `fused.py`.
`adapters.py` adds low-rank adapters to those passes, and `fp8_kernels.py` has the kernels' steps
for fp8 experts. `inference.py` is a forward pass that keeps nothing, for small batches and for fp8.
"""

from jax_moe_comm._experts.exchanges import Crossing
from jax_moe_comm._experts.inference import Inference, Routing, infer
from jax_moe_comm._experts.passes import run_experts
from jax_moe_comm._experts.steps import Settings

__all__ = [
    "Crossing",
    "Inference",
    "Routing",
    "Settings",
    "infer",
    "run_experts",
]

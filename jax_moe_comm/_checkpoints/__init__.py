"""Hugging Face checkpoints, as dicts of arrays."""

try:
    import huggingface_hub  # noqa: F401
    import safetensors  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("from_pretrained needs packages that the huggingface extra installs")
    raise

from jax_moe_comm._checkpoints.loading import PretrainedBlock

__all__ = ["PretrainedBlock"]

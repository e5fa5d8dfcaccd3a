"""Hugging Face checkpoints, to dicts of arrays and back."""

try:
    import huggingface_hub  # noqa: F401
    import safetensors  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note(
        "reading or writing a checkpoint needs packages that the huggingface extra installs"
    )
    raise

from jax_moe_comm._checkpoints.files import progress_bar
from jax_moe_comm._checkpoints.loading import PretrainedBlock
from jax_moe_comm._checkpoints.writer import Writer

__all__ = ["PretrainedBlock", "Writer", "progress_bar"]

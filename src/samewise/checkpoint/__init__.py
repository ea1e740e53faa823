"""Finding and reading a model's files."""

from samewise.checkpoint.files import ModelFiles
from samewise.checkpoint.locate import Checkpoint, locate

__all__ = ["Checkpoint", "ModelFiles", "locate"]

"""Finding and reading a model's files."""

from samewise.checkpoint.files import Files
from samewise.checkpoint.locate import locate, read_config

__all__ = ["Files", "locate", "read_config"]

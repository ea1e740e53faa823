"""`attach(model)` runs a transformers model's `generate` on samewise."""

from samewise.integrations.transformers.attachment import Attachment, attach

__all__ = ["Attachment", "attach"]

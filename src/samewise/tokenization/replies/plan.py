"""What one chat's reply may hold, as both the grammar and the parser must know it."""

from dataclasses import dataclass, field

from samewise.tokenization.replies.formats import ReasoningFormat, ToolFormat
from samewise.tokenization.replies.template import Region
from samewise.tokenization.replies.tools import ToolUse


@dataclass(frozen=True)
class ReplyPlan:
    """Plans that are equal have one grammar."""

    reasoning: ReasoningFormat | None = None
    """None also where the prompt has closed the reasoning."""
    starts_in_reasoning: bool = False
    tool_use: ToolUse | None = None
    tool_format: ToolFormat | None = None
    """With `tool_use`, it is None if only the checkpoint's response template knows the format."""
    regions: tuple[Region, ...] = field(default=(), compare=False)
    """With none, all the text is content."""
    opening: str = field(default="", compare=False)
    """The start of the reply that the prompt has written."""

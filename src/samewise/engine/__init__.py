"""Schedules searches onto a runner. Knows no tensors."""

from samewise.engine.cache import pages_for
from samewise.engine.group import Group, Progress
from samewise.engine.loop import Engine
from samewise.engine.scheduler import Limits, Scheduler

__all__ = ["Engine", "Group", "Limits", "Progress", "Scheduler", "pages_for"]

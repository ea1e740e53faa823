"""Schedules searches onto a runner. Knows no tensors."""

from samewise.engine.cache import pages_for
from samewise.engine.change import Change
from samewise.engine.group import Group, Progress
from samewise.engine.lifecycle import TAGS
from samewise.engine.loop import Engine, Stats
from samewise.engine.scheduler import Limits, Scheduler

__all__ = ["TAGS", "Change", "Engine", "Group", "Limits", "Progress", "Scheduler", "Stats", "pages_for"]

"""What every interface shares: from a user's model, prompts and settings to checked jobs, and back to outputs."""

from samewise.frontend.job import Job
from samewise.frontend.planner import Planner
from samewise.frontend.profile import Profile

__all__ = ["Job", "Planner", "Profile"]

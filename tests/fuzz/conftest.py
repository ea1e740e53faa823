import resource
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def no_warning_of_numpys(recwarn):
    """It would show a user a line of source, and not the cause."""
    yield
    assert [str(each) for each in recwarn if each.category is RuntimeWarning] == []


@pytest.fixture
def little_memory():
    """From here on, a huge allocation is a MemoryError, which no test here accepts."""
    used = int(Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0]) << 10
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used + (768 << 20), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, limits)

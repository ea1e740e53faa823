"""`make test` must be quick, so it runs a part of the repetitions. `make test-thorough` runs them all."""

import os

import pytest

EFFORT = int(os.environ.get("SAMEWISE_TEST_EFFORT", "1"))
IS_THOROUGH = EFFORT > 1

thorough = pytest.mark.skipif(not IS_THOROUGH, reason="slow: make test-thorough")


def repetitions(quick, full):
    return full if IS_THOROUGH else quick


def cases(quick, everything):
    """To parametrize by. Those beyond `quick` are left out of a quick run."""
    return list(everything if IS_THOROUGH else quick)

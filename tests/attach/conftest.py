import copy
from collections import Counter

import pytest

from samewise.integrations.transformers import generation


@pytest.fixture
def routes(monkeypatch):
    """Counts the calls that each way of decoding has answered."""
    counts = Counter()

    def counting(name, decode):
        def counted(*arguments):
            result = decode(*arguments)
            counts[name] += 1
            return result

        return counted

    for name in ("engine", "lockstep"):
        monkeypatch.setattr(generation, f"decode_in_{name}", counting(name, getattr(generation, f"decode_in_{name}")))
    return counts


@pytest.fixture
def live(tiny):
    """live(family) is a model of the test's own, to change as it likes."""
    return lambda family: copy.deepcopy(tiny(family).theirs)

"""The environment in which a Ray cluster talks to no other machine."""

import os
import site
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from huggingface_hub.constants import HF_HOME


@contextmanager
def private_cluster() -> Iterator[None]:
    """Start and stop the cluster inside it.

    Even with usage statistics off, Ray's head asks the clouds' metadata services where it runs, unless it finds a
    cluster's file in the home folder. So it gets a home of its own, and what we read from the real one is pinned.
    """
    with TemporaryDirectory(prefix="samewise-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "HOME": home,
            "USERPROFILE": home,
            "HF_HOME": HF_HOME,
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "none:",  # Some heads report even that the statistics are off.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray on 127.0.0.1.
        }
        with patch.dict(os.environ, variables):
            yield

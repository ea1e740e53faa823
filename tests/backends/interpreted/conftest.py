import numpy as np
import pytest


@pytest.fixture(autouse=True)
def same_sums_for_every_row(monkeypatch):
    """The interpreter's `dot` is NumPy's, whose BLAS on some processors sums a tile's rows in different orders."""
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: np.einsum("ik,kj", a.astype(dtype), b.astype(dtype)))

import runpy
from pathlib import Path

import pytest

from tests.support.effort import thorough

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "calls", "words"),
    [
        ("seq2seq_trainer", {"engine": 3}, "Fahrrad"),
        pytest.param("lm_eval_hflm", {"lockstep": 1}, "sky appears blue", marks=thorough),
    ],
)
def test_one_added_line_changes_no_result(routes, capsys, name, calls, words):
    runpy.run_path(EXAMPLES / f"{name}.py")
    printed = capsys.readouterr().out
    assert (routes, words in printed, printed.endswith(": True\n")) == (calls, True, True), printed

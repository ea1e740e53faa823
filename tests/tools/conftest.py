import functools

import pytest

from samewise import LLM
from tests.support.tools import Script, chat_model


@pytest.fixture(scope="session")
def chatty(tiny, tmp_path_factory):
    """chatty(style) is a tiny model with that style's template and tokens."""

    @functools.cache
    def make(style, family="gpt2"):
        model = chat_model(tiny, tmp_path_factory.mktemp("chat"), style, family)
        model.llm = LLM(model.name, enable_speculation=False)
        return model

    return make


@pytest.fixture
def script(monkeypatch):
    return Script(monkeypatch)

"""What programs may rely on. A release may add to surface.txt, and must keep all that it lists working.

After an addition: python -m tests.test_surface
"""

import ast
import dataclasses
import importlib
import inspect
import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import typer.main

from samewise.cli import _app
from samewise.engine.engine import Stats
from samewise.engine.speculation.speculator import DraftStats
from samewise.errors import Notice
from samewise.frontend.async_call import Call
from samewise.frontend.base_llm import ModelInfo
from samewise.integrations.transformers import Attachment
from samewise.models.ops import ModelDims
from samewise.outputs import RequestMetrics
from samewise.pipelines.tasks import Pipeline
from samewise.server import app
from samewise.server.config import ServerConfig
from samewise.settings.fields import ALL_BY_ANY_NAME, BY_ANY_NAME
from samewise.settings.options import OPTIONS, EngineConfig

MODULES = ("samewise", "samewise.integrations.trl", "samewise.integrations.ray", "samewise.integrations.transformers")
PINNED = Path(__file__).with_name("surface.txt")
RETURNED = (Attachment, Call, ModelInfo, Pipeline, RequestMetrics, Stats, Notice)


def signature(function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([each for each in parameters if each.name != "self"]))


def described(name, value):
    if not inspect.isclass(value):
        yield name + signature(value)
        return
    bases = [base.__name__ for base in value.__bases__] if issubclass(value, Exception) else []
    yield f"{name} is a {' and '.join(bases)}" if bases else name
    hides_init = value in RETURNED or dataclasses.is_dataclass(value) or issubclass(value, tuple | dict)
    for owner in [each for each in reversed(value.__mro__) if each.__module__.startswith("samewise")]:
        for member in dict.fromkeys([*inspect.get_annotations(owner), *vars(owner)]):
            if not member.startswith("_") or member in ("__call__", *["__init__"] * (not hides_init)):
                found = inspect.getattr_static(owner, member, None)
                yield f"{name}.{member}{signature(found) if inspect.isfunction(found) else ''}"


def routes():
    info = ModelInfo("m", "cpu", 9, 9, False, False)
    llm = SimpleNamespace(model_info=info, get_tokenizer=lambda: None, get_stats=lambda: Stats(0, 0, 0, 0))
    llm._spec, llm.get_draft_stats = (
        SimpleNamespace(max_model_len=9, options=EngineConfig(), dims=ModelDims(9, (), 9)),
        DraftStats,
    )
    waiting = list(app.build_app(llm, ServerConfig(api_key=["k"], enable_weight_routes=True))._app.routes)
    while waiting:
        if hasattr(route := waiting.pop(), "original_router"):
            waiting += route.original_router.routes
        else:
            yield from (f"{method} {re.sub(':path', '', route.path)}" for method in route.methods)


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))
    for kind in RETURNED:
        yield from described(kind.__name__, kind)
    yield from (f"setting {name}={field.default!r}" for name, field in BY_ANY_NAME.items())
    for_speech = {name: field for name, field in ALL_BY_ANY_NAME.items() if name not in BY_ANY_NAME}
    yield from (f"speech setting {name}={field.default!r}" for name, field in for_speech.items())
    yield from (f"option {name}={field.default!r}" for name, field in OPTIONS.items())
    for name, command in typer.main.get_command(_app).commands.items():
        # Every setting and option has its flag, which the tests of the CLI hold.
        own = (each for each in command.params if each.name not in {*BY_ANY_NAME, *OPTIONS})
        yield from (f"samewise {name} {' '.join(each.opts + each.secondary_opts)}" for each in own)
    yield from sorted(routes())


def pinned_after_changes():
    """A pinned signature also stays when it has gained defaults or optional last parameters: its calls still work."""
    current = list(dict.fromkeys(surface()))
    for old in PINNED.read_text().splitlines():
        with_defaults = re.compile(re.escape(old).replace(",", "(=None)?,").replace(r"\)", r"(, \*)?(, \w+=None)*\)"))
        if old not in current and (new := next(filter(with_defaults.fullmatch, current), None)):
            current.insert(current.index(new), old)
    return current


def test_the_public_surface_is_the_pinned_one():
    assert sorted(pinned_after_changes()) == sorted(PINNED.read_text().splitlines())


def test_no_class_name_is_used_twice():
    """In the package or in the C++, where each instruction set alone has its own vector types."""
    root = Path(__file__).parents[1]
    trees = [ast.parse(path.read_text()) for path in (root / "src").rglob("*.py*") if path.suffix in (".py", ".pyi")]
    python = [node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    native = "".join(path.read_text() for path in (root / "csrc").rglob("*.*") if path.parent.name != "simd")
    for names in (python, re.findall(r"\b(?:class|struct) (\w+)(?: :[^;{]*)? \{", native)):
        assert len(names) > 30
        assert [name for name, count in Counter(name.lstrip("_") for name in names).items() if count > 1] == []


if __name__ == "__main__":
    PINNED.write_text("\n".join(pinned_after_changes()) + "\n")

"""Makes a flag of every declared option and setting."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import typer

from samewise.settings.fields import GROUPS, Field
from samewise.settings.kinds import Flag, Integer, Many, Number, OneOf, Text
from samewise.settings.options import OPTIONS

# Of the names that are both an option and a setting, this one does more as an option, and the others as settings.
_AS_OPTION = "generation_config"
_SETTINGS = {title: [field for field in group if field.name != _AS_OPTION] for title, group in GROUPS.items()}
_SETTING_NAMES = {field.name for group in _SETTINGS.values() for field in group}
_PANELS = {
    **_SETTINGS,
    "Model and engine": [option for option in OPTIONS.values() if option.name not in _SETTING_NAMES],
}
_FIELD_OF = {name: field for group in _PANELS.values() for field in group for name in (field.name, *field.aliases)}


def with_declared_flags(command: Callable[..., None]) -> Callable[..., None]:
    """`command` gets the flags that were given as its first two arguments: `options` and `settings`."""

    def run(**arguments: Any) -> None:
        options: dict[str, Any] = {}
        settings: dict[str, Any] = {}
        for name, field in _FIELD_OF.items():
            if (text := arguments.pop(name)) is not None:
                value = field.kind.from_text(text) if isinstance(text, str) else text
                (settings if field.name in _SETTING_NAMES else options)[name] = value
        command(options, settings, **arguments)

    own = list(inspect.signature(command).parameters.values())[2:]
    parameters = [
        *own,
        *(parameter for panel, group in _PANELS.items() for field in group for parameter in _parameters(field, panel)),
    ]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameters(field: Field, panel: str) -> Iterator[inspect.Parameter]:
    """One for each name, so that two names with different values can be refused."""
    kind = field.kind
    repeats = isinstance(kind, Many) and isinstance(kind.item, Text)
    annotation = bool | None if isinstance(kind, Flag) else list[str] | None if repeats else str | None
    words = [field.help, "Repeatable." * repeats, f"It is {kind}." * isinstance(kind, OneOf)]
    if field.default not in (None, False):
        words.append(f"Built in: {field.default}.")
    metavar = (
        "N"
        if isinstance(kind, Integer)
        else "X"
        if isinstance(kind, Number)
        else "TEXT"
        if repeats or isinstance(kind, Text)
        else "VALUE"
    )
    for name in (field.name, *field.aliases):
        dashed = name.replace("_", "-")
        flags = (
            [f"--{dashed}/--no-{dashed}"]
            if isinstance(kind, Flag)
            else [f"--{dashed}", *([f"-{name}"] if len(name) == 1 else [])]
        )
        option = typer.Option(
            None,
            *flags,
            help=" ".join(filter(None, words)),
            metavar=None if isinstance(kind, Flag) else metavar,
            hidden=name != field.name,
            show_default=False,
            rich_help_panel=panel,
        )
        yield inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=annotation)

"""Makes a flag of every declared option and setting."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

import typer

from samewise.errors import InputError
from samewise.settings.fields import FIELDS, GROUPS
from samewise.settings.kinds import FLAG, Field, Kind
from samewise.settings.layers import SYSTEMS
from samewise.settings.options import OPTIONS
from samewise.settings.speech import REFUSED_FOR_SPEECH, SPEECH_FIELDS

Panels = Mapping[str, Sequence[Field]]

_METAVARS = {"flag": None, "integer": "N", "number": "X", "text": "TEXT", "texts": "TEXT"}
# Of the names that are both an option and a setting, this one does more as an option, and the others as settings.
_AS_OPTION = "generation_config"
SETTING_PANELS: Panels = {
    title: [field for field in group if field.name != _AS_OPTION] for title, group in GROUPS.items()
}
_FOR_FILES = {name: replace(FIELDS[name], default=value) for name, value in SYSTEMS["samewise"]["file"].items()}
BATCH_PANELS: Panels = {
    title: [_FOR_FILES.get(field.name, field) for field in group] for title, group in SETTING_PANELS.items()
}


class _OneOrSeveral(Kind[Any]):
    """Only for reading a flag. The setting's own kind judges the value."""

    def from_text(self, text: str) -> Any:
        values = list(map(super().from_text, map(str.strip, text.strip("[]").split(","))))
        return values if len(values) > 1 else values[0]


TEMPERATURES = replace(
    FIELDS["temperature"],
    kind=_OneOrSeveral("number", "a number, or several with commas", float),
    help="Divides the logits. 0 turns sampling off. For speech, a list such as 0,0.2,0.4 adds the fallbacks.",
)
_FOR_SPEECH = {
    "temperature": TEMPERATURES,
    "max_tokens": replace(FIELDS["max_tokens"], default=None, help="The most tokens for each window of 30 seconds."),
    "seed": replace(FIELDS["seed"], help="Fixes the draws. Unset: 0. With -1, one is drawn."),
}
SPEECH_PANELS: Panels = {
    "Speech": list(SPEECH_FIELDS.values()),
    **{
        title: [_FOR_SPEECH.get(field.name, field) for field in group if field.name not in REFUSED_FOR_SPEECH]
        for title, group in SETTING_PANELS.items()
    },
}
"""With these, --task is the setting for speech, and not the model's option."""
ANY_MODEL_PANELS: Panels = {
    **SETTING_PANELS,
    "Sampling": [TEMPERATURES if field.name == "temperature" else field for field in SETTING_PANELS["Sampling"]],
    "Speech": [field for field in SPEECH_FIELDS.values() if field.name not in ("task", "prompt")],
}
"""For a command that learns the kind of model later. --task stays an option, and --prompt is the command's own."""


def with_declared_flags(
    command: Callable[..., None], setting_panels: Panels, option_panels: Panels
) -> Callable[..., None]:
    """`command` gets the flags that were given as its first two arguments: `options` and `settings`."""
    setting_names = {field.name for group in setting_panels.values() for field in group}
    engine_options = [option for option in OPTIONS.values() if option.name not in setting_names]
    panels = {**setting_panels, **option_panels, "Model and engine": engine_options}

    def run(**arguments: Any) -> None:
        options: dict[str, Any] = {}
        settings: dict[str, Any] = {}
        for field in chain(*panels.values()):
            for name in (field.name, *field.aliases):
                if (text := arguments.pop(name)) is not None:
                    value = field.kind.from_text(text) if isinstance(text, str) else text
                    (settings if field.name in setting_names else options)[name] = value
        command(options, settings, **arguments)

    own = list(inspect.signature(command).parameters.values())[2:]
    parameters = [
        *own,
        *(parameter for panel, group in panels.items() for field in group for parameter in _parameters(field, panel)),
    ]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameters(field: Field, panel: str) -> Iterator[inspect.Parameter]:
    """One for each name, so that two names with different values can be refused."""
    form = field.kind.form
    annotation = bool | None if form == "flag" else list[str] | None if form == "texts" else str | None
    words = [field.help, "Repeatable." * (form == "texts"), f"It is {field.kind.words}." * (form == "choice")]
    if field.default not in (None, False):
        words.append(f"Built in: {field.default}.")
    for name in (field.name, *field.aliases):
        dashed = name.replace("_", "-")
        flags = [f"--{dashed}/--no-{dashed}"] if form == "flag" else [f"--{dashed}", *[f"-{name}"] * (len(name) == 1)]
        option = typer.Option(
            None,
            *flags,
            help=" ".join(filter(None, words)),
            metavar=_METAVARS.get(form, "VALUE"),
            hidden=name != field.name,
            show_default=False,
            rich_help_panel=panel,
        )
        yield inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=annotation)


def refuse_valued_switches(arguments: Sequence[str], fields: Iterable[Field]) -> None:
    """In `--do-sample false`, the word would become a prompt and the switch be on."""
    switches = {
        f"--{name.replace('_', '-')}" for field in fields if field.kind is FLAG for name in (field.name, *field.aliases)
    }
    for flag, word in pairwise(arguments):
        if flag in switches and word.lower() in ("true", "false"):
            raise InputError(f"{flag} takes no value. Write {flag} to turn it on, or --no-{flag[2:]} to turn it off.")

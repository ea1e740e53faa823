"""Prints docs/settings.md from the declarations."""

from collections.abc import Iterator, Sequence

from samewise.batch.config import BATCH_OPTIONS
from samewise.server.config import SERVER_OPTIONS
from samewise.settings.fields import GROUPS
from samewise.settings.kinds import Field, fields_of
from samewise.settings.options import ModelOptions, RunOptions
from samewise.settings.speech import SPEECH_FIELDS

INTRODUCTION = """\
# Settings and options

<!-- Written by `make docs`. Edit src/samewise/settings/ instead. -->

A *setting* belongs to a request: a keyword of `generate`, `chat`, `stream` or `SamplingParams`. An *option* belongs to
the engine: a keyword of `LLM`. Each is also a CLI flag, with dashes. There a switch is `--name` or `--no-name`, a
list is `1,2` or JSON, and a mapping is JSON.

[Decoding](decoding.md) says how settings combine. The default is the built-in one, which a model's file can
replace."""


def table(title: str, fields: Sequence[Field]) -> Iterator[str]:
    yield f"\n## {title}\n\n| Name | Takes | Default | Meaning |\n|---|---|---|---|"
    for field in fields:
        names = ", ".join(f"`{name}`" for name in (field.name, *field.aliases))
        default = "" if field.default is None else f"`{field.default}`"
        yield f"| {names} | {field.kind.words} | {default} | {field.help} |"


if __name__ == "__main__":
    print(INTRODUCTION)
    sections = {**GROUPS, "Speech: only for `transcribe`": list(SPEECH_FIELDS.values())}
    sections |= {"Options: the model and its defaults": fields_of(ModelOptions)}
    sections["Options: running it"] = fields_of(RunOptions)
    sections["Options of `samewise serve`"] = SERVER_OPTIONS
    sections["Options of `samewise batch`"] = BATCH_OPTIONS
    for title, fields in sections.items():
        print(*table(title, fields), sep="\n")

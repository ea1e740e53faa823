"""A form's fields, which are all texts, as the JSON object that another route would have been sent."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from samewise.errors import InputError, brief
from samewise.protocols.dialect import Json
from samewise.settings.kinds import Kind


def read_fields(fields: Iterable[tuple[str, str]], kinds: Mapping[str, Kind[Any]]) -> Json:
    """OpenAI's clients spell a list as `name[]` for each item, and a mapping as `name[key]`. An empty field is unset.

    A field without a kind keeps its text.
    """
    grouped = defaultdict[str, list[tuple[str, str]]](list)
    for spelt, text in fields:
        name = spelt.partition("[")[0]
        if text:
            grouped[name].append((spelt.removeprefix(name), text))
    return {name: _value(name, parts, kinds.get(name)) for name, parts in grouped.items()}


def _value(name: str, parts: list[tuple[str, str]], kind: Kind[Any] | None) -> Any:
    """Each part is the brackets after the name, and a text."""
    brackets, texts = {each for each, _ in parts}, [text for _, text in parts]
    if brackets == {""} and len(texts) == 1:
        return _whole(texts[0], kind) if kind else texts[0]
    if kind is None:
        return texts
    if brackets <= {"", "[]"}:
        return list(map((kind.items[0] if kind.items else kind).from_text, texts))
    is_flat_mapping = len(kind.items) == 2 and all(each.count("[") == 1 and each.endswith("]") for each in brackets)
    if is_flat_mapping:
        return {each[1:-1]: kind.items[1].from_text(text) for each, text in parts}
    raise InputError(
        f"{brief(name + max(brackets))} nests, and so loses its types in a form. Send {name} as JSON text."
    )


def _whole(text: str, kind: Kind[Any]) -> Any:
    if kind.form in ("flag", "choice") and text in ("True", "False"):  # As the requests library spells them.
        return text == "True"
    if kind.form == "texts" and text.startswith("["):
        with suppress(ValueError, RecursionError):  # Otherwise it is one text, such as [Music].
            return json.loads(text)
    return kind.from_text(text)

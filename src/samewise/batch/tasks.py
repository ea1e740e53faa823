"""From a row to what the model is asked, and what comes back."""

import json
import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from samewise.batch.config import BatchConfig
from samewise.batch.fields import Lack, column_of, field_names, find_field
from samewise.batch.table import is_blank, listed
from samewise.batch.text_files import parse_object
from samewise.errors import InputError, brief


@dataclass
class Task:
    position: int
    prompts: list[Any] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    """What stands before, between and after the answers, if the cell was split."""
    settings: dict[str, Any] = field(default_factory=dict)
    is_chat: bool = False
    num_texts: int = 1
    """How many its row has columns for."""
    has_scores: bool = False
    target: Any = None
    """To be scored, in place of generating."""
    request: dict[str, Any] | None = None
    """A line of an OpenAI batch file, in place of all that."""
    error: str | None = None


@dataclass
class Answer:
    """The journal stores these fields, so they are part of its format."""

    text: str | None = None
    finish_reason: str | None = None
    error: str | None = None
    tokens: int = 0
    has_unknown: bool = False
    was_truncated: bool = False
    status: int | None = None
    response: dict[str, Any] | None = None
    other_texts: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


def as_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # A spreadsheet shows no fraction.
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


class TaskBuilder:
    def __init__(self, config: BatchConfig, num_texts: int = 1) -> None:
        self._config, self._num_texts = config, num_texts
        try:
            parts = list(string.Formatter().parse(config.template or "{}"))
        except ValueError as error:
            raise InputError(
                f"--template cannot be read ({error}). Write a brace of its own as {{{{ or }}}}."
            ) from None
        default = config.column or "prompt"
        # Whatever stands between the braces is a name, with its colons and dots.
        self._parts = [
            (
                text,
                None
                if name is None
                else name + f"!{conversion}" * bool(conversion) + f":{spec}" * bool(spec) or default,
            )
            for text, name, spec, conversion in parts
        ]
        self._prompt_columns = list(dict.fromkeys(name for _, name in self._parts if name))
        if not self._prompt_columns:
            raise InputError('--template names no column. Put one in braces: "summarize: {article}".')
        if config.column and config.column not in self._prompt_columns:
            raise InputError(f"--template does not use the --column {brief(config.column)}. Leave one of them out.")
        if config.split and len(self._prompt_columns) > 1 and not config.column:
            raise InputError("--template has several columns. Say with --column which of them to split.")
        self._main = config.column or self._prompt_columns[0]
        self.columns = list(dict.fromkeys(filter(None, [*self._prompt_columns, config.target_column])))
        """All that a row must have."""

    def task(self, position: int, cells: Mapping[str, Any]) -> Task:
        try:
            task = self._ask(position, {name: self._cell(name, cells) for name in self._prompt_columns})
            task.settings, task.num_texts = self._settings(cells), self._num_texts
            task.has_scores = bool(self._config.scores or self._config.target_column)
            if name := self._config.target_column:
                if is_blank(target := self._cell(name, cells)) or target == []:
                    return Task(position)
                task.target = target if isinstance(target, list) else as_text(target)
        except InputError as error:
            return Task(position, error=str(error))
        return task

    def _cell(self, name: str, cells: Mapping[str, Any]) -> Any:
        if (value := find_field(name, cells)) is Lack.NO_FIELD:
            raise InputError(f"It has no {brief(name)}.")
        if value is Lack.NULL_ABOVE:
            return None
        if isinstance(value, bytes):
            try:
                return value.decode()
            except UnicodeError:
                raise InputError(f"Its {brief(name)} holds bytes that are not UTF-8 text.") from None
        return None if isinstance(value, float) and value != value else value  # pandas writes NaN for an empty cell.

    def _ask(self, position: int, values: dict[str, Any]) -> Task:
        config, main = self._config, values[self._main]
        if all(map(is_blank, values.values())):
            return Task(position)
        if isinstance(main, list | dict) and not (config.template or config.split):
            if isinstance(main, dict) and main and not any("prompt" in str(key) for key in main):
                inner = listed(list(field_names(main, f"{self._main}.")))
                raise InputError(
                    f"Its {brief(self._main)} is an object. Name one of its fields with --column: {inner}."
                )
            return Task(position, [main], is_chat=isinstance(main, list) and any(isinstance(m, dict) for m in main))
        texts = {name: as_text(value) for name, value in values.items()}
        pieces, gaps = (
            split_sentences(texts[self._main], config.split_language) if config.split else ([texts[self._main]], [])
        )
        prompts: list[Any] = [
            "".join(text + (piece if name == self._main else texts[name] if name else "") for text, name in self._parts)
            for piece in pieces
        ]
        if config.chat:
            system = [{"role": "system", "content": config.system}] if config.system else []
            prompts = [[*system, {"role": "user", "content": prompt}] for prompt in prompts]
        return Task(position, prompts, gaps, is_chat=config.chat)

    def _settings(self, cells: Mapping[str, Any]) -> dict[str, Any]:
        name = self._config.settings_column
        is_data = name == "none" or any(column_of(each, [name]) for each in self.columns)
        if is_data or isinstance(value := find_field(name, cells), Lack):
            return {}
        if isinstance(value, str) and value.lstrip().startswith("{"):
            return parse_object(value)
        if not (isinstance(value, dict) or is_blank(value) or value != value):
            raise InputError(
                f"Its {name} is {brief(value)}, but must be a JSON object. If that column is data, give "
                "--settings-column none."
            )
        return value if isinstance(value, dict) else {}


def split_sentences(text: str, language: str) -> tuple[list[str], list[str]]:
    """The sentences, and the white space around them. A line break always ends one."""
    from sentencex import segment

    sentences, gaps, end = [], [], 0
    for line in text.splitlines():
        pieces = [piece.strip() for piece in segment(language, line.encode(errors="replace").decode())]
        if "".join("".join(pieces).split()) != "".join(line.split()):
            pieces = [line.strip()]  # Nothing may be lost.
        for sentence in filter(None, pieces):
            start = text.index(sentence, end)
            sentences.append(sentence)
            gaps.append(text[end:start])
            end = start + len(sentence)
    return sentences, [*gaps, text[end:]]


def join_sentences(answers: list[str], gaps: list[str]) -> str:
    """Chinese and Japanese put no space after a sentence, which a translation may need."""
    text = gaps[0]
    for index, answer in enumerate(map(str.strip, answers), 1):
        text += answer + (gaps[index] or " " * (index < len(answers) and answer[-1:].isascii()))
    return text

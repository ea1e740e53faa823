"""A batch job's own options, declared once."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samewise.errors import InputError, brief
from samewise.settings.fields import Field
from samewise.settings.kinds import Flag, OneOf, Text

_FORMAT = OneOf("txt", "jsonl", "csv", "tsv", "parquet", "xlsx")
_BY_SUFFIX = {".ndjson": "jsonl", ".json": "jsonl", ".tab": "tsv", ".pq": "parquet", ".xlsm": "xlsx", ".text": "txt"}
_BY_SUFFIX |= {f".{name}": name for name in ("txt", "jsonl", "csv", "tsv", "parquet", "xlsx")}
_UNREAD = dict.fromkeys((".gz", ".bz2", ".xz", ".zip", ".zst"), "Use an unpacked file.")
_UNREAD |= dict.fromkeys((".xls", ".xlsb", ".ods", ".numbers"), "Use xlsx or CSV.")
_UNREAD |= dict.fromkeys((".doc", ".docx", ".pdf", ".rtf"), "Use plain text.")

# fmt: off
BATCH_OPTIONS = [
    Field("column", Text(), None, "The column that holds the prompt. Unset: prompt."),
    Field("template", Text(1 << 16), None, 'Makes the prompt from columns, such as "summarize: {article}".'),
    Field("split", OneOf("sentences"), None, "Answer each sentence of the cell on its own, and join the answers."),
    Field("split_language", Text(16), "en", "The language whose sentences --split finds."),
    Field("chat", Flag(), False, "Send each prompt as a user's message."),
    Field("system", Text(1 << 16), None, "The system message for --chat."),
    Field("settings_column", Text(), "settings", "The column with a row's own settings, as a JSON object; or none."),
    Field("output_column", Text(), "generated_text", "The name of the new column."),
    Field("input_format", _FORMAT, None, "Unset: by the file's ending, or else lines of text."),
    Field("output_format", _FORMAT, None, "Unset: by the file's ending, or else the input's."),
    Field("encoding", Text(40), None, "Of a text file, such as cp1252. Unset: UTF-8, or what its mark says."),
    Field("delimiter", Text(3), None, "Of a CSV input: one character, or tab. Unset: found from the header."),
    Field("quotes", Flag(), None, "Whether quotes enclose the cells of a CSV or TSV input. Unset: found out."),
    Field("sheet", Text(), None, "Of an xlsx input. Unset: the only one that has the columns."),
    Field("escape_formulas", Flag(), True, "In CSV and TSV, put ' before a text that a spreadsheet would run."),
    Field("served_model_name", Text(), None, "What an OpenAI batch file calls the model. Unset: MODEL."),
]
# fmt: on


@dataclass(frozen=True)
class Config:
    column: str | None
    template: str | None
    split: str | None
    split_language: str
    chat: bool
    system: str | None
    settings_column: str
    output_column: str
    input_format: str | None
    output_format: str | None
    encoding: str | None
    delimiter: str | None
    quotes: bool | None
    sheet: str | None
    escape_formulas: bool
    served_model_name: str | None

    def __post_init__(self) -> None:
        if self.system and not self.chat:
            raise InputError("--system needs --chat.")

    @classmethod
    def take(cls, given: dict[str, Any]) -> "Config":
        """Removes its options from the others."""
        values: Mapping[str, Any] = {option.name: given.pop(option.name, None) for option in BATCH_OPTIONS}
        return cls(
            **{
                o.name: o.default if values[o.name] is None else o.kind.parse(o.name, values[o.name])
                for o in BATCH_OPTIONS
            }
        )


def format_of(path: Path, given: str | None, fallback: str) -> str:
    if not given and (advice := _UNREAD.get(path.suffix.lower())):
        raise InputError(f"samewise does not read or write {path.suffix} files such as {brief(path.name)}. {advice}")
    return given or _BY_SUFFIX.get(path.suffix.lower(), fallback)

"""A batch job's own options, declared once."""

from dataclasses import dataclass
from pathlib import Path

from samewise.errors import InputError, brief
from samewise.settings.kinds import FLAG, declare, fields_of, integer, one_of, text

_FORMAT = one_of("txt", "jsonl", "csv", "tsv", "parquet", "xlsx")
_BY_SUFFIX = {".ndjson": "jsonl", ".json": "jsonl", ".tab": "tsv", ".pq": "parquet", ".xlsm": "xlsx", ".text": "txt"}
_BY_SUFFIX |= {f".{name}": name for name in ("txt", "jsonl", "csv", "tsv", "parquet", "xlsx")}
_UNREAD = dict.fromkeys((".gz", ".bz2", ".xz", ".zip", ".zst"), "Use an unpacked file.")
_UNREAD |= dict.fromkeys((".xls", ".xlsb", ".ods", ".numbers"), "Use xlsx or CSV.")
_UNREAD |= dict.fromkeys((".doc", ".docx", ".pdf", ".rtf"), "Use plain text.")


# fmt: off
@dataclass(frozen=True)
class BatchConfig:
    """A job's manifest stores these names, so they are part of its format."""

    column: str | None = declare(text(), None,
        "The column that holds the prompt, or a field inside one, such as translation.en. Unset: prompt.")
    template: str | None = declare(text(1 << 16), None,
        'Makes the prompt from columns, such as "summarize: {article}".')
    split: str | None = declare(one_of("sentences"), None,
        "Answer each sentence of the cell on its own, and join the answers.")
    split_language: str = declare(text(16), "en", "The language whose sentences --split finds.")
    chat: bool = declare(FLAG, False, "Send each prompt as a user's message.")
    system: str | None = declare(text(1 << 16), None, "The system message for --chat.")
    settings_column: str = declare(text(), "settings",
        "The column with a row's own settings, as a JSON object; or none.")
    output_column: str = declare(text(), "generated_text", "The name of the new column.")
    scores: bool | None = declare(FLAG, None, "Add each text's score, and the sum of its tokens' logprobs.")
    target_column: str | None = declare(text(), None,
        "Generate nothing, but score the text in this column as the answer to the prompt.")
    input_format: str | None = declare(_FORMAT, None, "Unset: by the file's ending, or else lines of text.")
    output_format: str | None = declare(_FORMAT, None, "Unset: by the file's ending, or else the input's.")
    encoding: str | None = declare(text(40), None,
        "Of a text file, such as cp1252. Unset: UTF-8, or what its mark says.")
    delimiter: str | None = declare(text(3), None,
        "Of a CSV input: one character, or tab. Unset: found from the header.")
    quotes: bool | None = declare(FLAG, None,
        "Whether quotes enclose the cells of a CSV or TSV input. Unset: found out.")
    header_row: int | None = declare(integer(1, 10_000), None,
        "The line of a CSV or TSV input, or the row of an xlsx input, that is its header. Unset: found out.")
    sheet: str | None = declare(text(), None, "Of an xlsx input. Unset: the only one that has the columns.")
    escape_formulas: bool = declare(FLAG, True, "In CSV and TSV, put ' before a text that a spreadsheet would run.")
    served_model_name: str | None = declare(text(), None, "What an OpenAI batch file calls the model. Unset: MODEL.")

    def __post_init__(self) -> None:
        if self.system and not self.chat:
            raise InputError("--system needs --chat.")
        if self.target_column and self.split:
            raise InputError("--target-column scores whole texts. Leave out --split.")
# fmt: on


BATCH_OPTIONS = fields_of(BatchConfig)


def format_of(path: Path, given: str | None, fallback: str) -> str:
    if not given and (advice := _UNREAD.get(path.suffix.lower())):
        raise InputError(f"samewise does not read or write {path.suffix} files such as {brief(path.name)}. {advice}")
    return given or _BY_SUFFIX.get(path.suffix.lower(), fallback)

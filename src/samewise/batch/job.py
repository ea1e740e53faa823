"""A job as the user asked for it, checked whole before anything is written."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path
from typing import Any

from samewise.batch.binary_files import open_parquet, open_xlsx
from samewise.batch.columns import Column, new_columns
from samewise.batch.config import BatchConfig, format_of
from samewise.batch.delimited import open_delimited
from samewise.batch.fields import missing_fields
from samewise.batch.state import FORMAT_VERSION, JobFolder, digest
from samewise.batch.table import Reading, Record, Table, find_column, library
from samewise.batch.tasks import Task, TaskBuilder
from samewise.batch.text_files import Lines, open_json_lines, open_text, refuse_fence
from samewise.batch.worker import MOST_SEQUENCES, RowKind, resolve_row
from samewise.batch.writers import XLSX_ROWS
from samewise.checkpoint.files import read_text
from samewise.errors import InputError, brief
from samewise.frontend.defaults import given_generation_file
from samewise.frontend.input_processor import InputProcessor
from samewise.frontend.model_spec import ModelSpec
from samewise.settings.fields import BY_ANY_NAME, read_values
from samewise.settings.kinds import fields_of, pop_options
from samewise.settings.options import OPTIONS, ModelOptions, read_options

# The others change no output, or are part of the model's revision.
_LOCATIONS = re.compile("revision|adapter|tokenizer|download_dir|trust_remote_code")
_DECISIVE = [option.name for option in fields_of(ModelOptions) if not _LOCATIONS.search(option.name)]
_DECISIVE += ["backend", "device", "dtype", "quantization"]
# A retry may change all else, but not which rows there are and where their answers go.
FIXED = "input model input_format output_format output_column name_of_the_lines".split()
FIXED += ["encoding", "delimiter", "sheet", "quotes", "header_row", "scores", "target_column", "texts_in_a_row"]
_FORMATS_OF_OPTION = {
    "encoding": ("txt", "jsonl", "csv", "tsv"),
    "delimiter": ("csv", "tsv"),
    "quotes": ("csv", "tsv"),
    "header_row": ("csv", "tsv", "xlsx"),
    "sheet": ("xlsx",),
}


class BatchJob:
    def __init__(
        self,
        model: str,
        source: Path,
        target: Path,
        options: Mapping[str, Any],
        settings: Mapping[str, Any],
        *,
        overwrite: bool,
    ) -> None:
        self.model, self.source, self.target, self.options = model, source, target, dict(options)
        self.config = config = pop_options(BatchConfig, self.options)
        self.settings, engine = read_values(settings), read_options(self.options)
        self.seed: int | None = None if (seed := self.settings.pop("seed", None)) == -1 else seed
        self._tasks = TaskBuilder(config, self.settings.get("n", 1))
        _check_paths(source, target)
        self._stamp = _stamp(source)
        kind = format_of(source, config.input_format, "txt")
        self.format = format_of(target, config.output_format, kind)
        stored = None if overwrite else JobFolder(target).read()
        self.format_version = stored.format_version if stored else FORMAT_VERSION
        self.table = self._open(kind, is_format_1=self.format_version == 1)
        self.rows = sum(1 for _ in self.table.records())
        self._check_output()
        self.new_columns = self._new_columns()
        self._check_columns()
        self.table.notes += self._reading_notes(kind)

        spec = ModelSpec(model, engine)
        num_texts = MOST_SEQUENCES if self.table.is_openai else self.settings.get("n", 1)
        processor = InputProcessor(spec)
        processor.refuse_text()
        resolve_row(
            processor,
            self.settings,
            RowKind(config.chat, num_texts, scores_target=bool(config.target_column)),
        )
        if "logprobs" in self.settings and not self.table.is_openai:
            self.table.notes.append("Each token's logprob has no column. Use --scores, or an OpenAI batch file.")
        if config.chat and spec.chat_template is None:
            raise InputError(f"{model} has no chat template. Give --chat-template, or leave out --chat.")
        self.revision = spec.checkpoint.fingerprint()
        self.identity = self._identity(spec, kind)

    def _identity(self, spec: ModelSpec, input_format: str) -> dict[str, Any]:
        """All that decides the output. The manifest stores it, so its keys are part of that format."""
        options = spec.options
        identity = {name: value for name in _DECISIVE if (value := getattr(options, name)) != OPTIONS[name].default}
        identity |= {"input": digest(self.source), "model": self.revision, "seed": self.seed}
        identity |= self.settings | asdict(self.config) | {"input_format": input_format, "output_format": self.format}
        identity["name_of_the_lines"] = self.table.columns[0] if input_format == "txt" != self.format else None
        if last_rank := max((column.rank for column in self.new_columns), default=0):
            identity["texts_in_a_row"] = last_rank + 1
        if modules := options.lora_modules:
            locate = spec.checkpoint.locate_adapter
            identity["lora_modules"] = {name: locate(path).fingerprint() for name, path in modules.items()}
        # An option that may name a file counts by its text.
        path = given_generation_file(options)
        texts = {
            "chat_template": options.chat_template and spec.chat_template,
            "generation_config": path and read_text(path),
        }
        identity |= {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items() if text}
        return dict(json.loads(json.dumps({name: value for name, value in identity.items() if value is not None})))

    def task(self, position: int, record: Record) -> Task:
        if record.error:
            return Task(position, error=record.error)
        if self.table.is_openai:
            return Task(position, request=record.cells or {"body": {}})
        return self._tasks.task(position, record.cells)

    def check_unchanged(self) -> None:
        if _stamp(self.source) != self._stamp:
            raise InputError(f"{self.source} changed while the job ran. Start again with --overwrite.")

    def _open(self, kind: str, *, is_format_1: bool) -> Table:
        config = self.config
        reading = Reading(self.source, self._tasks.columns, config, is_format_1)
        if kind == "parquet":
            return open_parquet(reading, [config.settings_column] if self.format in ("parquet", "txt") else None)
        if kind == "xlsx":
            return open_xlsx(reading)
        lines = Lines(reading)
        if kind == "txt":
            return open_text(reading, lines)
        refuse_fence(reading, lines)
        return open_json_lines(reading, lines) if kind == "jsonl" else open_delimited(reading, lines, kind)

    def _reading_notes(self, kind: str) -> Iterator[str]:
        for name, formats in _FORMATS_OF_OPTION.items():
            if getattr(self.config, name) is not None and kind not in formats:
                yield f"--{name.replace('_', '-')} has no effect, as the input is read as {kind} (--input-format)."
        if self.format_version == 1 and kind != "parquet" and not self._has_todays_rows(kind):
            yield (
                f"An earlier samewise began this job, and found other rows in {self.source} than this one would. "
                "The job keeps those rows; --overwrite starts again."
            )

    def _has_todays_rows(self, kind: str) -> bool:
        try:
            pairs = zip_longest(self.table.records(), self._open(kind, is_format_1=False).records())
            return all(old and new and repr(old.cells) == repr(new.cells) for old, new in pairs)
        except InputError:
            return False

    def _check_output(self) -> None:
        table, config = self.table, self.config
        if table.is_openai and self.format != "jsonl":
            raise InputError("The answers to an OpenAI batch file are JSON Lines. Give the output the ending .jsonl.")
        if table.is_openai and (config.column or config.template or config.split or config.chat):
            raise InputError(
                "An OpenAI batch file has whole requests. Leave out --column, --template, --split and --chat."
            )
        if table.is_openai and (config.scores or config.target_column):
            raise InputError("An OpenAI batch file asks for logprobs itself. Leave out --scores and --target-column.")
        if self.format == "txt" and (config.scores or config.target_column or self.settings.get("n", 1) > 1):
            raise InputError("A line of text has room for one text and no score. Write CSV or JSON Lines.")
        if self.format == "xlsx" and self.rows > XLSX_ROWS:
            raise InputError(f"There are {self.rows} rows, and xlsx holds {XLSX_ROWS}. Write CSV or Parquet.")
        if needed := {"xlsx": "openpyxl", "parquet": "pyarrow.parquet"}.get(self.format):
            library(needed)

    def _new_columns(self) -> list[Column]:
        has_none = self.format == "txt" or self.table.is_openai
        return [] if has_none else new_columns(self.table.columns, self.config, self.settings.get("n", 1))

    def _check_columns(self) -> None:
        table, config = self.table, self.config
        name = config.settings_column
        is_named = name not in ("settings", "none") and not find_column(name, table.columns)
        if is_named and missing_fields([name], (record.cells for record in table.records())):
            raise InputError(f"{self.source} has no column {brief(config.settings_column)}. Mend --settings-column.")
        if idle := [name for name in table.columns if name in BY_ANY_NAME and name not in self._tasks.columns]:
            table.notes.append(f"The column {idle[0]} is only copied. A row's settings go in the column settings.")


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _check_paths(source: Path, target: Path) -> None:
    if not source.is_file():
        raise InputError(f"There is no file {brief(str(source))}. A job reads its input twice, so it cannot be a pipe.")
    if not target.parent.is_dir():
        raise InputError(f"There is no folder {brief(str(target.parent))} for the output. Make it first.")
    if target.name in ("", "-") or (target.exists() and (not target.is_file() or target.samefile(source))):
        raise InputError(
            f"The output {brief(str(target))} must be an ordinary file, and not the input. Choose another."
        )

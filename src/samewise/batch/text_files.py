"""A text file's lines, and the two formats that have a row on each: plain text and JSON Lines."""

import codecs
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from samewise.batch.fields import missing_fields, no_field
from samewise.batch.header import TopRow, rows_to_search
from samewise.batch.table import DELIMITERS, MAX_COLUMNS, MAX_ROW_CHARACTERS, Reading, Record, Table, folded
from samewise.errors import InputError, brief, first_line
from samewise.settings.kinds import MAX_JSON_DEPTH, is_text, load_json

_BINARY = {b"PK\x03\x04": "an xlsx or zip file", b"PAR1": "a Parquet file", b"\x1f\x8b": "compressed with gzip"}
_LINE_END = re.compile(r"\r{0,2}\n|\r")  # Python's csv on Windows may write CR CR LF.
_USUAL_HEADERS = {"prompt", "prompts", "text", "texts", "input", "source", "sentence", "sentences", "question"}
_SURROGATE = re.compile("[\ud800-\udfff]")
# UTF-32's first mark starts with UTF-16's.
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]


def encoding_by_mark(start: bytes) -> str | None:
    return next((name for mark, name in _MARKS if start.startswith(mark)), None)


def mended(text: str) -> str:
    """With a replacement character for each byte that could not be decoded."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _newline(start: str) -> str | None:
    """The argument of `open` for a file that starts so."""
    ends = _LINE_END.findall(start)
    if ends[:1] == ["\r"]:
        return None  # Any end counts, and reads as LF.
    if 2 * ends.count("\r") > len(ends):
        return ""  # Any end counts, and stays as it is, since these may lie in quoted cells.
    return "\n"  # A lone CR is a stray one, which must not shift the rows.


class Lines:
    """Iterates over a file's lines, with their ends. A byte that cannot be decoded stays as half a surrogate pair."""

    def __init__(self, reading: Reading) -> None:
        path, encoding = reading.path, reading.config.encoding
        with path.open("rb") as file:
            head = file.read(1 << 16)
        marked = encoding_by_mark(head)
        self._path, self.has_mark, self._encoding = path, marked is not None, marked or encoding or "utf-8"
        if kind := next((kind for start, kind in _BINARY.items() if head.startswith(start)), None):
            raise InputError(f"{path} is {kind}, not text. Give it its usual ending, or unpack it.")
        try:
            b"".decode(self._encoding), "".encode(self._encoding)
            start = codecs.getincrementaldecoder(self._encoding)("replace").decode(head)
        except (LookupError, ValueError) as error:
            raise InputError(f"Cannot read {path} as {brief(encoding)}. Try --encoding cp1252 or utf-16-le.") from error
        if start.count("\0") * 8 > len(start):
            raise InputError(f"{path} is binary, or UTF-16 without a mark. Save it as UTF-8, or give --encoding.")
        if reading.is_format_1:
            self._end: str | None = "\r" if "\r" in start and "\n" not in start[:-1] else "\n"
        else:
            self._end = _newline(start)
        self._check_encoding()

    def __iter__(self) -> Iterator[str]:
        try:
            with self._path.open(encoding=self._encoding, errors="surrogateescape", newline=self._end) as file:
                for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                    if len(line) > MAX_ROW_CHARACTERS:
                        raise InputError(
                            f"Line {number} of {self._path} passes the limit of {MAX_ROW_CHARACTERS} "
                            "characters. Split it."
                        )
                    # Joining files leaves marks inside, and DOS ends a file with Ctrl-Z.
                    if line := line.removeprefix("\ufeff").removesuffix("\x1a"):
                        yield line
        except UnicodeError as error:
            raise InputError(f"{self._path} is not whole {self._encoding} text. Save it as UTF-8.") from error

    def _check_encoding(self) -> None:
        """A few bad lines among good ones fail alone. More than that, and the encoding is another."""
        good = bad = first = 0
        for number, line in enumerate(self, 1):
            if not is_text(line):
                bad, first = bad + 1, first or number
            elif not line.isascii():
                good += 1
        if bad > good:
            raise InputError(
                f"Line {first} of {self._path} is not {self._encoding} text; it may be in a Windows code page. "
                "Save it as UTF-8, or name its encoding, such as --encoding cp1252."
            )


def undecodable(text: str) -> str | None:
    return None if is_text(text) else "It has bytes that are not valid in the file's encoding. Save it as UTF-8."


def refuse_fence(reading: Reading, lines: Lines) -> None:
    if not reading.is_format_1 and re.fullmatch(r"```\w*\s*", next(iter(lines), "")):
        raise InputError(f"{reading.path} starts with a Markdown code fence. Remove the two lines with ```.")


def refuse_hidden_table(reading: Reading, lines: Lines) -> None:
    """Excel saves its tab-delimited text with the ending .txt, and one column of it has no tab."""
    top = [line.replace('"', "") for line in islice(lines, rows_to_search(reading))]
    for delimiter in DELIMITERS:
        rows = [TopRow(number, line.split(delimiter)) for number, line in enumerate(top, 1)]
        for index, row in enumerate(rows):
            if folded(reading.wanted[0]) in row.names and _heads_a_table(rows, index):
                raise InputError(
                    f"Line {row.number} of {reading.path} looks like a header. Say what the file is: "
                    "--input-format csv, or --input-format txt to have that line answered too."
                )


def _heads_a_table(rows: list[TopRow], index: int) -> bool:
    """Further down, the column's name may be a word of the text."""
    above = [row for row in rows[:index] if not row.is_remark]
    width = len(rows[index].cells)
    below = [len(row.cells) for row in rows[index + 1 :] if row.texts]
    return not above or (len(above) == 1 and width == 1) or (width > 1 and 2 * below.count(width) > len(below) > 0)


def _text_notes(reading: Reading, lines: Lines) -> Iterator[str]:
    """What suggests that the lines are not simply prompts."""
    if stray := next((number for number, line in enumerate(lines, 1) if "\r" in line.rstrip("\r\n")), None):
        yield f"Line {stray} holds a carriage return, which stays in its text, as the other lines end with a line feed."
    top = [line.rstrip("\r\n") for line in islice(lines, rows_to_search(reading)) if line.strip()]
    if reading.config.input_format or not top:
        return
    if folded(top[0]) in _USUAL_HEADERS:
        yield f"The line {brief(top[0])} is answered too. If it is a header, give --input-format csv and --column."
    elif all("\t" in line.strip() for line in top):
        yield "Each line is one prompt, with its tabs. If they part columns, give --input-format tsv and --column."
    elif all(line.startswith('{"') for line in top):
        yield "Each line is one prompt, though it looks like JSON. To read its fields, give --input-format jsonl."


def open_text(reading: Reading, lines: Lines) -> Table:
    """A line goes by whatever one name is asked for."""
    wanted = reading.wanted
    if not (reading.config.input_format or reading.is_format_1):
        refuse_hidden_table(reading, lines)
    if len(wanted) > 1:
        raise InputError(f"Lines of text have no columns, but {len(wanted)} are named. Use one, or --input-format.")

    def records() -> Iterator[Record]:
        for number, line in enumerate(lines, 1):
            yield Record(number, {wanted[0]: mended(line.rstrip("\r\n"))}, undecodable(line))

    notes = list(_text_notes(reading, lines))
    return Table(reading.path, "txt", records, list(wanted), list(wanted), has_mark=lines.has_mark, notes=notes)


def open_json_lines(reading: Reading, lines: Lines) -> Table:
    path = reading.path

    def records() -> Iterator[Record]:
        return (_parse(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())

    columns: dict[str, None] = {}
    first_error, objects, requests = None, 0, 0
    for record in records():
        columns |= dict.fromkeys(record.cells)
        objects, requests = objects + (not record.error), requests + ({"custom_id", "body"} <= record.cells.keys())
        first_error = first_error or (record.error and f"Line {record.line}: {record.error}")
        if len(columns) > MAX_COLUMNS:
            raise InputError(f"The rows of {path} have more than {MAX_COLUMNS} different keys. Nest them under one.")
    is_document = next((line.strip() for line in lines if line.strip()), "") in ("[", "{")
    if is_document or (first_error and not objects):
        raise InputError(
            f"{path} is not JSON Lines, with one whole object on each line ({first_error}). For an array: jq -c '.[]'"
        )
    is_openai = 2 * requests > objects
    if objects and not is_openai and (missing := missing_fields(reading.wanted, (row.cells for row in records()))):
        raise no_field(reading, missing, (row.cells for row in records()))
    return Table(path, "jsonl", records, list(columns), list(columns), is_openai=is_openai)


def _parse(number: int, line: str) -> Record:
    if error := undecodable(line):
        return Record(number, {}, error)
    try:
        value = parse_object(line)
    except InputError as failure:
        return Record(number, {}, str(failure))
    return Record(number, value, raw=line)


def parse_object(text: str) -> dict[str, Any]:
    try:
        value = load_json(text, MAX_JSON_DEPTH)
    except RecursionError:
        raise InputError(f"It nests deeper than the limit of {MAX_JSON_DEPTH} levels.") from None
    except ValueError as error:
        raise InputError(f"{brief(text)} is not valid JSON: {first_line(getattr(error, 'msg', error))}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{brief(text)} is not a JSON object.")
    return value

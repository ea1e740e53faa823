"""Files as people save them."""

import csv
import datetime
import io
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

TEXTS = ["café, one", 'the "red"; fish', "two\nlines"]


def table(delimiter=",", header=("id", "prompt"), end="\n", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **dialect).writerows([header, *enumerate(TEXTS)])
    return text.getvalue().replace("\n", end)


FORMS = {
    "plain.csv": table().encode(),
    "marked.csv": table(end="\r\n").encode("utf-8-sig"),
    "semicolons.csv": table(";").encode(),
    "declared.csv": f"sep=;\n{table(';')}".encode(),
    "pipes.csv": table("|", quoting=csv.QUOTE_ALL).encode(),
    "unicode.csv": table("\t", end="\r\n").encode("utf-16"),
    "header.csv": table(header=("id", " Prompt\xa0")).encode(),
    "title.csv": f"Prompt,\n\n{table()}".encode(),
    "titles.csv": f"Our news, in full\nof May\n{table(';')};\n\n".encode(),
    "blanks.csv": table().replace("\n1", "\n\n,\n1").encode() + b"\x1a",
    "padded.csv": table()
    .replace('0,"', '0, "')
    .replace('1,"', '1, "')
    .replace('2,"', '2, "')
    .replace("id,", "id, ")
    .encode(),
    "quoted.tsv": table("\t").encode(),
    "wide.tsv": table("\t").encode("utf-32"),
    "commas.tsv": table().encode(),
    "exported.csv": f"Exported by:,Anna\n\n{table()}".encode(),
    "details.csv": f"Exported by;Anna\nRows;3\n;\n{table(';')}".encode(),
    "keys.csv": f"Column:,prompt\nDate:,2026-05-01\n{table()}".encode(),
    "comments.csv": (60 * "# by Anna, in May\n" + table()).encode(),
    "sentence.csv": f"Our news, in full\n{table()}".encode(),
    "joined.csv": table().replace("\n1", "\n\ufeffID,Prompt\n1").encode(),
    "mac.csv": table(end="\r").encode(),
    "mac-excel.csv": table(end="\r").replace("two\rlines", "two\nlines").encode(),
    "mixed.csv": table().replace("\n", "\r", 1).replace("\n", "\r\n", 1).encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_table_in_any_form_gives_the_same(batch, jsonl, answer, name):
    Path(name).write_bytes(FORMS[name])
    assert batch(name, "out.jsonl")[0] == 0
    assert [list(row.values())[:3] for row in jsonl("out.jsonl")] == [
        [str(i), t, answer(t)] for i, t in enumerate(TEXTS)
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252", "utf-16-le"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "lines"), [("in.txt", ["café", "two"]), ("in.jsonl", ['{"prompt":"café"}', "", '{"prompt":"two"}'])]
)
def test_lines_in_any_encoding_give_the_same_or_a_message(batch, jsonl, encoding, end, name, lines):
    Path(name).write_bytes(end.join(lines).encode(encoding))
    status, err = batch(name, "out.jsonl")
    if encoding in ("cp1252", "utf-16-le"):
        assert (status, "--encoding" in err) == (2, True)
        status, _ = batch(name, "out.jsonl", "--encoding", encoding)
    assert (status, [row["prompt"] for row in jsonl("out.jsonl")]) == (0, ["café", "two"])


@pytest.mark.parametrize(
    ("name", "content", "prompts", "failed_lines"),
    [
        (
            "in.csv",
            b'id,prompt\n1,"open\n2,two\n3,a, b\n4\n5,"x"y\n6,six',
            ['"open', "two", "a, b", "", '"x"y', "six"],
            [2, 4, 5, 6],
        ),
        ("in.csv", b'id, "prompt",kind\n1,a,b', ["a"], []),
        ("in.csv", b'id,prompt\r1,"a\nb"\r2,c\r', ["a\nb", "c"], []),
        ("in.csv", b'id,prompt\n1,"a\rb\rc\rd"\n', ["a\rb\rc\rd"], []),
        ("in.csv", b"id,prompt\n1,a\r2,b\r3,c\r", ["a", "b", "c"], []),
        ("in.csv", b",prompt,kind\na,one,prompt\nb,two,answer", ["one", "two"], []),
        ("in.csv", b"prompt,tag,tag\none,prompt,a\ntwo,b,c", ["one", "two"], []),
        ("in.csv", b"id,prompt\r\r\n1,a\r\r\n2,b\rc\r\r\n", ["a", "b\rc"], [3]),
        ("in.jsonl", b'{"prompt": "a"}\r{"prompt": "b"}\r\n{"prompt": "c"}\n', ["a", "b", "c"], []),
        ("in.csv", b"prompt\none, two\n\nred\n\n", ["one, two", "", "red"], []),
        ("in.tsv", b'id\tprompt\n1\t"Yes," he said\n2\t"No', ['"Yes," he said', '"No'], []),
        ("in.tsv", b'id\tprompt\n1\t"Yes\n2\tand\n3\tno."', ['"Yes', "and", 'no."'], []),
        ("in.txt", "é\n".encode() + b"\xff\n" + "\ufeffé".encode(), ["é", "\ufffd", "é"], [2]),
    ],
)
def test_a_broken_row_takes_no_other_with_it(batch, jsonl, name, content, prompts, failed_lines):
    Path(name).write_bytes(content)
    batch(name, "out.jsonl")
    rows = jsonl("out.jsonl")
    assert [row["prompt"] for row in rows] == prompts
    assert [int(row["error"].split()[1][:-1]) for row in rows if row["error"]] == failed_lines


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("in.txt", "id\tprompt\r\n1\tone\r\n".encode("utf-16"), "--input-format csv"),
        ("in.csv", b"id,kind,text\n1,answer,one\n2,prompt,two\n3,answer,red", "no column 'prompt' if line 1"),
        ("in.txt", b"prompt\r\nhello", "Line 1 of in.txt looks like a header"),
        ("in.txt", b'\n"Prompt"\nhello', "Line 2 of in.txt looks like a header"),
        ("in.txt", b"News\nof May\n\nid\tprompt\n1\thello", "Line 4 of in.txt looks like a header"),
        ("in.csv", b",text\n0,prompt\n1,red", "no column 'prompt' if line 1"),
        ("in.csv", b"name,kind,text\na,answer,one\n\nb,prompt,two", "no column 'prompt' if line 1"),
        ("in.csv", b"text\none\nprompt\nred", "no column 'prompt' if line 1"),
        ("in.csv", b"Column,prompt\n\nid,prompt\n1,one", "--header-row 1, or 3"),
        ("in.csv", b"# id,prompt,kind\na,one,prompt\nb,two,answer", "--header-row 1, or 2"),
        ("in.csv", b"News\nBy:,Anna\n\nid,text\n1,one", "Its columns: 'id', 'text'."),
        ("in.csv", b"```csv\nprompt\none\n```", "code fence"),
    ],
)
def test_a_header_is_not_taken_for_data_nor_data_for_a_header(batch, name, content, words):
    Path(name).write_bytes(content)
    status, err = batch(name, "out.jsonl")
    assert (status, words in err) == (2, True)


def save(name, rows):
    if name.endswith(".csv"):
        return Path(name).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book.save(name)


@pytest.mark.parametrize("name", ["in.csv", "in.xlsx"])
def test_a_header_below_details_is_found_or_asked_for(batch, jsonl, answer, name):
    body = [["id", "prompt"], [1, "one"], ["id", "prompt"], [2, "two"]]
    save(name, [["Exported by:", "Anna"], [], *body])
    status, err = batch(name, "found.jsonl")
    assert (status, " 3; what stands above" in err, " 5 repeats the header" in err) == (0, True, True)
    assert [row["generated_text"] for row in jsonl("found.jsonl")] == [answer("one"), answer("two")]
    save(name, [["Exported by", "Anna"], *body])
    assert "give --header-row 2" in batch(name, "told.jsonl")[1]
    assert " 1 of in." in batch(name, "told.jsonl", "--header-row", 1)[1]
    assert batch(name, "told.jsonl", "--header-row", 2)[0] == 0
    assert jsonl("told.jsonl") == jsonl("found.jsonl")


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        ("prompt\nhello", ("--input-format", "txt", "--sheet", "a"), "--sheet has no effect"),
        ("Text\nhello", (), "The line 'Text' is answered too"),
        ("Go.\tGeh.\nHi.\tHallo!", (), "--input-format tsv"),
        ('{"prompt": 1}\n{"prompt": 2}', (), "--input-format jsonl"),
        ("one\ntwo\rred\nfish", (), "Line 2 holds a carriage return"),
        ("one\ntwo\nprompt\nBe quick, prompt, and kind\nred", (), "5 of 5 rows"),
    ],
)
def test_every_line_of_a_text_is_answered_and_a_doubt_is_said(batch, jsonl, content, flags, words):
    Path("in.txt").write_bytes(content.encode())
    status, err = batch("in.txt", "out.jsonl", *flags)
    assert (status, words in err) == (0, True), err
    assert [row["prompt"] for row in jsonl("out.jsonl")] == content.split("\n")


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_a_nested_field_goes_wherever_a_column_does(batch, jsonl, answer, name):
    rows = [
        {"translation": None, "tags": ["red"], "meta": None},
        {"translation": {"en": "one", "pt.br": "um"}, "tags": ["a", "b"], "meta": {"settings": {"max_tokens": 2}}},
    ]
    jsonl("in.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), "in.parquet")

    def texts(*flags):
        assert batch(name, "out.parquet", "--overwrite", *flags)[0] == 0
        return pq.read_table("out.parquet")["generated_text"].to_pylist()

    assert texts("--column", "translation.en") == ["", answer("one")]
    flags = ("--template", "{tags.0} {Translation[EN]} {translation.pt.br}", "--settings-column", "meta.settings")
    assert texts(*flags) == [answer("red  "), answer("a one um", max_tokens=2)]
    status, err = batch(name, "no.txt", "--column", "translation.eng")
    assert (status, "Did you mean translation.en?" in err) == (2, True)
    assert "with --column: 'translation.en'" in batch(name, "no.txt", "--column", "translation")[1]


def test_a_parquet_map_is_an_object(batch, jsonl, answer):
    pq.write_table(pa.table({"text": pa.array([{"en": "one"}], pa.map_(pa.string(), pa.string()))}), "in.parquet")
    batch("in.parquet", "out.jsonl", "--column", "text.en")
    assert jsonl("out.jsonl")[0]["generated_text"] == answer("one")


def test_one_column_comes_out_with_commas_and_quotes_can_be_letters(batch):
    Path("in.csv").write_text('prompt\none, two\n"red"\n')
    batch("in.csv", "out.csv", "--no-quotes")
    rows = csv.reader(io.StringIO(Path("out.csv").read_text("utf-8-sig")))
    assert [row[0] for row in rows] == ["prompt", "one, two", '"red"']


def test_a_csv_opens_rightly_in_a_spreadsheet(batch, tiny):
    Path("in.csv").write_text("n;prompt;n\n-5;one;é\n")
    flags = ("--allowed-token-ids", tiny("gpt2").tokenizer("=").input_ids[0])
    _, err = batch("in.csv", "out.csv", *flags, model=tiny("gpt2").name)
    expected = "\ufeffn;prompt;n;generated_text;finish_reason;error\r\n-5;one;é;'========;length;\r\n".encode()
    assert Path("out.csv").read_bytes() == expected
    assert "1 cells got a '" in err
    batch("in.csv", "raw.csv", *flags, "--no-escape-formulas", model=tiny("gpt2").name)
    assert Path("raw.csv").read_bytes() == expected.replace(b"'", b"")
    batch("out.csv", "again.xlsx", *flags, "--output-column", "second", model=tiny("gpt2").name)
    header, row = openpyxl.load_workbook("again.xlsx").active.rows
    assert [cell.value for cell in header[-3:]] == ["second", "second_finish_reason", "second_error"]
    assert (row[-3].value, row[-3].data_type) == ("========", "s")


def test_parquet_keeps_its_types(batch, answer):
    count = 2500
    columns = {
        "prompt": ["one", None] * (count // 2),
        "when": pa.array(range(count), pa.timestamp("ns")),
        "tags": [[1]] * count,
    }
    source = pa.table(columns | {"settings": [{"max_tokens": 1, "top_k": None}] * count})
    pq.write_table(source, "in.parquet", row_group_size=700)
    assert batch("in.parquet", "out.parquet", "--limit", 1100)[0] == batch("in.parquet", "out.parquet")[0] == 0
    result = pq.read_table("out.parquet")
    assert result.select(source.column_names).equals(source)
    assert result["generated_text"].to_pylist() == [answer("one", max_tokens=1), ""] * (count // 2)


def test_xlsx(batch, answer):
    book, day = openpyxl.Workbook(), datetime.datetime(2026, 5, 1)
    book.active.append(["notes"])
    sheet = book.create_sheet("news")
    for row in (["News"], [], ["day", "Prompt "], [day, "one"], [], [2, 12], [3, "=A1"], [4, "#N/A"], [5, None, "x"]):
        sheet.append(row)
    book.save("in.xlsx")
    status, err = batch("in.xlsx", "out.xlsx")
    header, *rows = openpyxl.load_workbook("out.xlsx").active.values
    assert (status, header) == (3, ("day", "Prompt ", None, "generated_text", "finish_reason", "error"))
    assert [row[:4] for row in rows[:2]] == [(day, "one", None, answer("one")), (2, 12, None, answer("12"))]
    assert [row[-1] and row[-1][:18] for row in rows[2:]] == ["Row 7: Its formula", "Row 8: Its cell ho", None]
    assert "header is in row 3" in err
    book.copy_worksheet(sheet)
    book.save("two.xlsx")
    assert "--sheet" in batch("two.xlsx", "two.csv")[1]


@pytest.mark.parametrize("name", ["in.xlsx", "in.parquet", "in.csv", "in.xls", "in.csv.gz"])
def test_a_file_that_is_not_what_its_name_says(batch, name):
    Path(name).write_bytes(b"PK\x03\x04 and no more")
    status, err = batch(name, "out.jsonl")
    assert (status, err.count("\n")) == (2, 1)


def test_what_a_chat_template_leaves_out_of_a_row_is_said_once(batch, jsonl):
    jsonl("in.jsonl", [{"prompt": [{"role": "user", "content": "one"}, {"role": "critic", "content": "two"}]}] * 2)
    status, err = batch("in.jsonl", "out.jsonl", "--chat", "--chat-template", "{{ messages[0].content }}")
    assert (status, err.count("the model never sees them: messages[1] ('critic')")) == (0, 1)

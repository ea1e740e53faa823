"""The kinds of content that a response template can name. Each reads one region's text, or raises ValueError."""

import ast
import json
from collections.abc import Callable, Mapping
from typing import Any

import regex

Options = Mapping[str, Any]

_BARE_KEY = r"""(?<=[{,])\s*(?P<key>[^\s{}\[\],:"<][^{}\[\],:"<]*?)\s*(?=:)"""
_JSON_STRING = r'"(?:[^"\\]|\\.)*"'
_CONSTANTS = {"true": True, "false": False, "null": None}


def read_content(text: str, kind: str, options: Options) -> Any:
    return READERS[kind](text, options)


def _read_text(text: str, options: Options) -> str:
    return text.strip() if options.get("strip", True) else text


def _read_json(text: str, options: Options) -> Any:
    try:
        return json.loads(_as_standard_json(text, options), strict=False)  # Models put line breaks in strings.
    except ValueError:
        if options.get("allow_non_json"):
            return _read_text(text, options)
        raise


def _as_standard_json(text: str, options: Options) -> str:
    """A dialect may have its own quotes around strings, and none around keys."""
    forms = [
        f"{regex.escape(start)}(?P<string>.*?){regex.escape(end)}" for start, end in options.get("string_delims", ())
    ]
    forms += [_BARE_KEY] * bool(options.get("unquoted_keys"))
    if not forms:
        return text

    def quoted(match: regex.Match[str]) -> str:
        return json.dumps(match[match.lastgroup]) if match.lastgroup else match[0]

    return regex.sub("|".join([*forms, _JSON_STRING]), quoted, text, flags=regex.DOTALL)


def _read_value(text: str, reader: Options | None) -> Any:
    return read_content(text, reader.get("name", "text"), reader.get("args", {})) if reader else text


def _read_tags(text: str, options: Options) -> dict[str, Any]:
    """`tags_only` is our own option: any other text between the tags is then a fault."""
    pattern, choice = regex.compile(options["tag_pattern"], regex.DOTALL), options.get("value_parser_by")
    if options.get("tags_only") and pattern.sub("", text).strip():
        raise ValueError("there is text outside the tags")
    values: dict[str, list[Any]] = {}
    for tag in pattern.finditer(text):
        reader = (choice and choice["parsers"].get(tag[choice["group"]])) or options.get("value_parser")
        values.setdefault(tag["key"], []).append(_read_value(tag["value"], reader))
    merges = options.get("merge_duplicates")
    return {key: each if merges and len(each) > 1 else each[-1] for key, each in values.items()}


def _read_lines(text: str, options: Options) -> dict[str, Any]:
    entries = (line.partition(options.get("kv_sep", ":")) for line in text.split(options.get("line_sep", "\n")))
    return {
        _read_text(key, options): _read_value(_read_text(value, options), options.get("value_parser"))
        for key, separator, value in entries
        if separator
    }


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def _read_python_calls(text: str, _: Options) -> list[dict[str, Any]]:
    """Such as `[weather(city="Oslo")]`. Nothing is run."""

    def read(call: ast.expr) -> dict[str, Any]:
        if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
            raise ValueError("it is no call with keywords")
        arguments = {each.arg: ast.literal_eval(_JsonConstants().visit(each.value)) for each in call.keywords}
        return {"name": ast.unparse(call.func), "arguments": arguments}

    try:
        calls = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, MemoryError) as error:  # Its parser reports deep nesting as a lack of memory.
        raise ValueError("it is not Python") from error
    return list(map(read, calls.elts if isinstance(calls, ast.List) else [calls]))


READERS: dict[str, Callable[[str, Options], Any]] = {
    "text": _read_text,
    "int": lambda text, _: int(text),
    "float": lambda text, _: float(text),
    "bool": lambda text, _: text.strip().lower() in ("true", "1"),
    "json": _read_json,
    "xml-inline": _read_tags,
    "kv-lines": _read_lines,
    "python-call-list": _read_python_calls,
}

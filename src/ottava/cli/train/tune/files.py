"""The data files of `ottava train --model`, read a part at a time and checked."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ottava.cli.options import UsageError

BLOCK = 2**18  # characters of a text file that are read at a time, and then on to the end of the line
_JSON_LINES = ".jsonl", ".ndjson", ".json"
_TABLES = ".csv", ".tsv", ".parquet", ".arrow"
_ROLES = "system", "developer", "user", "assistant", "tool"
_FORMS = 'write each line as {"text": "..."} or {"messages": [{"role": "user", "content": "..."}, ...]}'
_JSON_TYPES = {dict: "an object", list: "a list", str: "a string", bool: "true or false", type(None): "null"}


class Text(NamedTuple):
    text: str
    ends: bool = True  # false for a block of a file that has more


class Chat(NamedTuple):
    place: str  # the file and line, for errors
    messages: list[dict[str, Any]]
    tools: list[Any] | None


def read(path: Path) -> Iterator[Text | Chat]:
    """A document for each line of JSON Lines. Any other file is one text."""
    suffix, is_empty = path.suffix.lower(), True
    if suffix in _TABLES:
        raise UsageError(f"{path} is a table; save it as .jsonl, and {_FORMS}")
    try:
        # Bad bytes come through as surrogates, so that `_check_unicode` can tell their line.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for document in _json_lines(path, file) if suffix in _JSON_LINES else _blocks(path, file):
                if isinstance(document, Chat) or document.text.strip():
                    is_empty = False
                    yield document
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}; pass a readable text or JSON Lines file") from error
    if is_empty:
        raise UsageError(f"{path} has no text; fill it, or leave it out")


def _blocks(path: Path, file: TextIO) -> Iterator[Text]:
    line, block = 1, file.read(BLOCK) + file.readline(BLOCK)
    if _starts_with_a_record(block):
        raise UsageError(f"{path} holds JSON Lines, but would be read as plain text; rename it to end in .jsonl")
    while block:
        _check_unicode(path, line, block)
        following = file.read(BLOCK) + file.readline(BLOCK)
        yield Text(block, ends=not following)
        line, block = line + block.count("\n"), following


def _starts_with_a_record(text: str) -> bool:
    try:
        first = json.loads(text.lstrip().partition("\n")[0])
    except ValueError:
        return False
    return isinstance(first, dict) and ("text" in first or "messages" in first)


def _check_unicode(path: Path, first_line: int, text: str) -> None:
    """UTF-16 without a BOM would pass for UTF-8, but for its zero bytes."""
    try:
        text.encode()
        position, fault = text.find("\0"), "has a zero byte, as UTF-16 and binary files do"
    except UnicodeEncodeError as error:
        position, fault = error.start, "is not UTF-8"
    if position >= 0:
        line = first_line + text.count("\n", 0, position)
        raise UsageError(f"{path}, line {line} {fault}; save the file as plain text in UTF-8")


def _json_lines(path: Path, file: TextIO) -> Iterator[Text | Chat]:
    for number, line in enumerate(file, 1):
        _check_unicode(path, number, line)
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        if line.strip() in ("[", "{", "[{"):
            raise UsageError(f"{place} starts JSON that runs over several lines; {_FORMS}")
        try:
            record = json.loads(line.rstrip())
            json.dumps(record, ensure_ascii=False).encode()  # an escape can spell half a character
        except json.JSONDecodeError as error:
            raise UsageError(f"{place} is not JSON ({error.msg}: column {error.colno}); {_FORMS}") from error
        except UnicodeEncodeError as error:
            half = ascii(error.object[error.start])
            raise UsageError(f"{place} has {half}, which is half of a character; mend or remove it") from error
        yield _document(place, record)


def _document(place: str, record: Any) -> Text | Chat:
    """A field that is null counts as absent, which is how tables of mixed records are written."""
    _check_type(place, "the line", record, dict)
    if record.get("messages") is not None:
        _check_type(place, '"messages"', record["messages"], list)
        messages = [_message(f"{place}, message {n}", message) for n, message in enumerate(record["messages"], 1)]
        if not any(message["role"] == "assistant" for message in messages):
            raise UsageError(f'{place} has no message with the role "assistant", so nothing to learn; add one')
        if record.get("tools") is not None:
            _check_type(place, '"tools"', record["tools"], list)
        return Chat(place, messages, record.get("tools"))
    if "text" not in record:
        raise UsageError(f'{place} has the fields {json.dumps(list(record))}, but no "text" or "messages"; {_FORMS}')
    _check_type(place, '"text"', record["text"], str)
    return Text(record["text"])


def _message(place: str, message: Any) -> dict[str, Any]:
    """With its content as one string, which every template takes."""
    _check_type(place, "it", message, dict)
    message = {key: value for key, value in message.items() if value is not None}
    if "tool_calls" in message:
        message.setdefault("content", "")
    for field in ("role", "content"):
        if field not in message:
            raise UsageError(f'{place} has no "{field}"; {_FORMS}')
    if message["role"] not in _ROLES:
        raise UsageError(f"{place} has the role {json.dumps(message['role'])}; use one of {', '.join(_ROLES)}")
    if isinstance(parts := message["content"], list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            raise UsageError(f'{place} has content that is not text; keep only the parts that have a "text"')
        message["content"] = "".join(part["text"] for part in parts)
    _check_type(place, '"content"', message["content"], str)
    return message


def _check_type(place: str, what: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        found = _JSON_TYPES.get(type(value), "a number")
        raise UsageError(f"{place}: {what} is {found}, not {_JSON_TYPES[kind]}; {_FORMS}")

"""The data of `ottava train --model`: from files to rows."""

import json

import numpy as np
import pytest
import torch

from ottava.cli.options import UsageError

pytest.importorskip("transformers")

from support.tuning import TEMPLATE, chat, json_lines, sentences, tokenizer

from ottava.cli.train.tune import files, rows
from ottava.cli.train.tune.tokens import Encoder

RECORDS = [{"text": "Le café\u2028est prêt."}, chat("Où ?", "Ici.")]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
PROSE = "Le café est prêt.\n\nIl pleut sur mon cœur.\n"


def encoded(path, context=64, template=TEMPLATE):
    return Encoder(tokenizer(template), context, 272).encode([path], path.parent)


def shown(pieces):
    """Each piece as text, with what is learned in brackets."""
    texts, decode = [], tokenizer().decode
    for piece in np.split(pieces.tokens, pieces.bounds[1:-1]):
        runs = np.split(piece, np.flatnonzero(np.diff(piece < 0)) + 1)
        texts.append("".join(decode((~run).tolist()) if run[0] < 0 else f"[{decode(run.tolist())}]" for run in runs))
    return texts


def test_a_text_is_cut_into_pieces_that_each_open_and_only_the_last_closes(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK", 6)
    (tmp_path / "a.txt").write_text("abcdefgh\nij\n")
    assert shown(encoded(tmp_path / "a.txt", 6)) == ["<s>[abcde]", "<s>[fgh\n]", "<s>[ij\n</s>]"]
    assert shown(encoded(json_lines(tmp_path / "a.jsonl", [{"text": "<s>a</s>"}]))) == ["<s>[a</s>]"]


FORGETFUL = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('!')[-1]")
PROMPTS_OTHERWISE = TEMPLATE.replace("%}<assistant>", "%}<assistant>Hm.")


@pytest.mark.parametrize(
    ("template", "want"),
    [
        (TEMPLATE, ["<s><user>é</s><assistant>[so!é</s>]<user>c</s><assistant>[d</s>]"]),
        (PROMPTS_OTHERWISE, ["<s><user>é</s><assistant>[so!é</s>]<user>c</s><assistant>[d</s>]"]),
        (
            FORGETFUL,
            ["<s><user>é</s><assistant>[so!é</s>]", "<s><user>é</s><assistant>é</s><user>c</s><assistant>[d</s>]"],
        ),
    ],
    ids=["plain", "prompts otherwise", "rewrites earlier turns"],
)
def test_a_chat_teaches_the_assistants_turns(tmp_path, template, want):
    pieces = encoded(json_lines(tmp_path / "a.jsonl", [chat("é", "so!é", "c", "d", "unanswered")]), template=template)
    assert shown(pieces) == want and set(pieces.origins) == {0}


def test_long_chats_are_cut_and_counted(tmp_path):
    pieces = encoded(json_lines(tmp_path / "a.jsonl", [chat("a", "bcdefgh"), chat("too long", "b"), chat("a", "b")]), 8)
    assert (
        shown(pieces) == ["<s><user>a</s><assistant>[bcd]", "<s><user>a</s><assistant>[b</s>]"]
        and pieces.cut_chats == 2
    )


@pytest.mark.parametrize(
    ("name", "content", "clean"),
    [
        ("b.TXT", PROSE.replace("\n", "\r\n").encode("utf-8-sig"), "a.txt"),
        ("b.md", PROSE.replace("\n", "\r").encode(), "a.txt"),
        ("b.JSONL", LINES.replace("\n", "\r\n \r\n").encode("utf-8-sig"), "a.jsonl"),
        ("b.json", "\n".join(json.dumps({"text": None, "messages": None} | r) for r in RECORDS).encode(), "a.jsonl"),
        ("b.jsonl", LINES.replace('"Ici."', '[{"type": "text", "text": "Ici."}]').encode(), "a.jsonl"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_as_people_save_it_gives_the_same_tokens(tmp_path, name, content, clean):
    (tmp_path / name).write_bytes(content)
    (tmp_path / clean).write_bytes((PROSE if clean == "a.txt" else LINES).encode())
    got, want = encoded(tmp_path / name), encoded(tmp_path / clean)
    assert shown(got) == shown(want) and got.crc == want.crc


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", None, "a.txt: No such file"),
        ("a.txt", " \n", "a.txt has no text"),
        ("a.txt", "a\nb\ncafé".encode("cp1252"), "a.txt, line 3 is not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "line 1 has a zero byte"),
        ("a.txt", LINES, "rename it to end in .jsonl"),
        ("a.CSV", "text\na", "is a table"),
        ("a.jsonl", LINES + '\n{"text": "a}', r"a.jsonl, line 4 is not JSON \(Unterminated string"),
        ("a.json", json.dumps(RECORDS, indent=2), "line 1 starts JSON that runs over several lines"),
        ("a.json", json.dumps(RECORDS), "line 1: the line is a list, not an object"),
        ("a.jsonl", '{"Text": "a"}', r'line 1 has the fields \["Text"\], but no "text" or "messages"'),
        ("a.jsonl", '{"text": 1}', '"text" is a number, not a string'),
        ("a.jsonl", r'{"text": "\ud83d"}', "half of a character"),
        ("a.jsonl", LINES.replace("assistant", "gpt"), 'line 2, message 2 has the role "gpt"'),
        ("a.jsonl", LINES.replace("content", "value"), 'line 2, message 1 has no "content"'),
        ("a.jsonl", json.dumps(chat("a")), 'no message with the role "assistant"'),
        ("a.jsonl", json.dumps(chat([{"type": "image"}], "a")), "content that is not text"),
        ("a.jsonl", json.dumps(chat("a" * 64, "b")), "raise --context"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_data_gets_its_file_line_and_cause(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(UsageError, match=message):
        encoded(tmp_path / name)


@pytest.mark.parametrize(
    ("template", "message"), [(None, "no chat template"), ("{{ raise_exception('no') }}", r"refuses it \(no\)")]
)
def test_a_chat_needs_a_template_that_takes_it(tmp_path, template, message):
    with pytest.raises(UsageError, match=f"line 2.*{message}"):
        encoded(json_lines(tmp_path / "a.jsonl", RECORDS), template=template)


@pytest.mark.parametrize("packs", [True, False])
def test_a_pass_has_each_document_once_and_none_that_is_held_out(tmp_path, packs):
    texts = [f"{n} {text}" for n, text in enumerate(sentences(200))]
    pieces = encoded(json_lines(tmp_path / "a.jsonl", [{"text": text} for text in texts]))
    train, held_out = (rows.Rows(pieces, chosen, 64, packs) for chosen in rows.split(pieces, 64))
    assert held_out.sizes.sum() / len(pieces.tokens) == pytest.approx(0.05, abs=0.01)
    assert train.sizes.mean() > 0.95 * 64 if packs else len(train) + len(held_out) == len(texts)
    first, second = (train.of_step(step, len(train), seed=0) for step in (0, 1))
    assert sorted(first) == sorted(second) and list(first) != list(second)
    found, decode = [], tokenizer().decode
    for part, chosen in (train, first), (held_out, np.arange(len(held_out))):
        batch = part.batch(chosen, torch.device("cpu"))
        assert (batch.labels >= 0).sum() == part.targets(chosen) and batch.longest == batch.bounds.diff().max()
        for tokens, labels, positions in zip(*(x.flatten().split(batch.bounds.diff().tolist()) for x in batch[:3])):
            assert positions.tolist() == list(range(len(tokens))) and labels[0] < 0
            if labels.max() >= 0:
                assert torch.equal(labels[1:], tokens[1:])
                found.append(decode(tokens))
    assert sorted(found) == sorted(f"<s>{text}</s>" for text in texts)

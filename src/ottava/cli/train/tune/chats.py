"""Chats as the model's template writes them, and where in that the assistant speaks."""

import datetime
from typing import Any, NamedTuple

from ottava.cli.options import UsageError
from ottava.cli.train.tune.files import Chat

_TODAY = datetime.datetime(2025, 1, 1)  # some templates write the date, and a run must resume on another day
_STAND_IN = {"role": "assistant", "content": "\ue000"}  # a private-use character, with which no real turn starts


class Transcript(NamedTuple):
    text: str
    turns: list[range]  # the characters to learn: each of the assistant's turns, with the mark that ends it


def transcripts(chat: Chat, tokenizer: Any) -> list[Transcript]:
    """Usually one. Some templates rewrite a turn once others follow it, to drop its reasoning for example.

    Such a turn ends a transcript of its own, so that it is learned in the form in which the model must produce it.
    """
    if not tokenizer.chat_template:
        raise UsageError(
            f'{chat.place} has "messages", but the tokenizer has no chat template; '
            'pass a model that has one, such as an instruction-tuned one, or write the line as {"text": "..."}'
        )
    if not tokenizer.is_fast:
        raise UsageError(f'{chat.place} has "messages", which need a tokenizer.json; add one to the model')
    found: list[Transcript] = []
    for index, message in enumerate(chat.messages):
        if message["role"] == "assistant":
            text = _written(chat, chat.messages[: index + 1], tokenizer)
            earlier = found.pop().turns if found and text.startswith(found[-1].text) else []
            found.append(Transcript(text, [*earlier, range(_start(chat, index, text, tokenizer), len(text))]))
    return found


def _start(chat: Chat, index: int, text: str, tokenizer: Any) -> int:
    """Where the assistant takes over in `text`, which ends with the message at `index`."""
    before = chat.messages[:index]
    if before and text.startswith(prompt := _written(chat, before, tokenizer, prompts=True)):
        return len(prompt)
    # This template prompts in other words than it records. So find where another answer would differ.
    other = _written(chat, [*before, _STAND_IN], tokenizer)
    return next((place for place, (ours, theirs) in enumerate(zip(text, other)) if ours != theirs), len(text))


def _written(chat: Chat, messages: list[dict[str, Any]], tokenizer: Any, prompts: bool = False) -> str:
    try:
        return tokenizer.apply_chat_template(
            messages, tools=chat.tools, add_generation_prompt=prompts, tokenize=False, strftime_now=_TODAY.strftime
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise UsageError(f"{chat.place}: the model's chat template refuses it ({error}); mend the line") from error

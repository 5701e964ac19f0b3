"""Documents as tokens, in a mapped file, cut into pieces that fit a row.

A token that is only read, and never predicted, is stored as `~token`, which is negative. A piece starts with one.
"""

import array
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ottava.cli.options import UsageError
from ottava.cli.train.tune import chats, files
from ottava.cli.train.tune.files import Chat, Text

_AT_ONCE = 2**21  # characters, which the tokenizer spreads over its threads


class Pieces(NamedTuple):
    """Piece i is `tokens[bounds[i]:bounds[i + 1]]`."""

    tokens: np.ndarray
    bounds: np.ndarray
    origins: np.ndarray  # a number for each piece. The transcripts of one chat share it, and are held out together
    crc: int  # of the tokens and bounds
    cut_chats: int  # those that lost their end, since they were longer than a row

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.bounds)


class Encoder:
    """Turns documents into pieces of at most `context` tokens, for a model that embeds `vocabulary` of them."""

    def __init__(self, tokenizer: Any, context: int, vocabulary: int) -> None:
        self.tokenizer, self.context, self.vocabulary = tokenizer, context, vocabulary
        bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        self.opening = [bos] if tokenizer("a")["input_ids"][:1] == [bos] else []
        self.closing = [] if eos is None else [eos]

    def encode(self, paths: Sequence[Path], scratch: Path) -> Pieces:
        """The tokens go to a file without a name in the folder `scratch`, which lasts as long as the result."""
        bounds, origins, crc, cut_chats = array.array("q", [0]), array.array("q"), 0, 0
        with tempfile.TemporaryFile(dir=scratch) as file:
            for related in self._related_pieces(paths):
                cut_chats += any(len(piece) > self.context for piece in related)
                origin = len(origins)
                for piece in (piece[: self.context] for piece in related):
                    piece[0] = min(piece[0], ~piece[0])  # nothing comes before it
                    if piece.max() >= 0:
                        self._check_embedded(piece)
                        file.write(piece.tobytes())
                        crc = zlib.crc32(piece.tobytes(), crc)
                        bounds.append(bounds[-1] + len(piece))
                        origins.append(origin)
            if not origins:
                names = " ".join(map(str, paths))
                raise UsageError(
                    f"{names}: nothing to learn in any document's first {self.context} tokens; raise --context"
                )
            file.flush()
            tokens = np.memmap(file, np.int32, "r")
        return Pieces(tokens, np.array(bounds), np.array(origins), zlib.crc32(bounds, crc), cut_chats)

    def _related_pieces(self, paths: Sequence[Path]) -> Iterator[list[np.ndarray]]:
        """One piece of a text at a time, or all the transcripts of a chat."""
        for documents in _in_lots(document for path in paths for document in files.read(path)):
            texts = [document.text for document in documents if isinstance(document, Text)]
            encoded = iter(self._tokenized(texts)["input_ids"] if texts else ())
            for document in documents:
                if isinstance(document, Chat):
                    yield [self._of_transcript(each) for each in chats.transcripts(document, self.tokenizer)]
                else:
                    yield from ([piece] for piece in self._of_text(next(encoded), document.ends))

    def _tokenized(self, text: str | list[str], **options: bool) -> Any:
        return self.tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False, **options)

    def _of_text(self, tokens: list[int], ends: bool) -> Iterator[np.ndarray]:
        """Each piece gets the opening token, without which some models fail. A text may spell out its own."""
        if tokens[:1] == self.opening:
            tokens = tokens[1:]
        if ends and tokens[-1:] != self.closing:
            tokens = tokens + self.closing
        room = self.context - len(self.opening)
        for start in range(0, len(tokens), room):
            yield np.array(self.opening + tokens[start : start + room], np.int32)

    def _of_transcript(self, transcript: chats.Transcript) -> np.ndarray:
        encoded = self._tokenized(transcript.text, return_offsets_mapping=True)
        tokens, (starts, stops) = np.array(encoded["input_ids"], np.int32), np.array(encoded["offset_mapping"]).T
        learned = np.any([(stops > turn.start) & (starts < turn.stop) for turn in transcript.turns], axis=0)
        return np.where(learned, tokens, ~tokens)

    def _check_embedded(self, piece: np.ndarray) -> None:
        if (largest := int(np.maximum(piece, ~piece).max())) >= self.vocabulary:
            raise UsageError(
                f"the data has token {largest}, {self.tokenizer.decode([largest])!r}, but the model has "
                f"vocab_size={self.vocabulary}; give the model a tokenizer that fits it"
            )


def _in_lots(documents: Iterable[Text | Chat]) -> Iterator[list[Text | Chat]]:
    lot, size = [], 0
    for document in documents:
        lot.append(document)
        size += len(document.text if isinstance(document, Text) else str(document.messages))
        if size >= _AT_ONCE:
            yield lot
            lot, size = [], 0
    yield lot

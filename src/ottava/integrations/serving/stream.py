"""The tensors of an export, a few at a time: first gathered, which takes all ranks, and then encoded by one."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from ottava.common.formats import TENSOR
from ottava.integrations.serving import pretrained
from ottava.integrations.serving.codes import Cast, casts_of, encode
from ottava.integrations.serving.contents import Contents, Whole
from ottava.integrations.serving.layouts import Layout
from ottava.integrations.serving.pretrained import Checkpoint, PreTrainedModel
from ottava.pytorch.tools.fusion import Sharer

EntryBatch = dict[str, Whole]  # entries of the state dict that are written together


class Export(NamedTuple):
    """A model of transformers on its way to a file."""

    model: PreTrainedModel
    contents: Contents
    checkpoint: Checkpoint
    layout: Layout | None

    def gathered(self) -> Iterator[EntryBatch]:
        entries = self.contents.entries
        batches = {key: [key] for key in (*self.checkpoint.renamed, *self.checkpoint.coded)}
        for keys in (*self._sharing_a_scale(), *_by_block(self.checkpoint.rearranged)):
            batches |= {key: [] for key in keys} | {keys[0]: keys}
        for keys in filter(None, map(batches.get, entries)):
            yield {key: entries[key].gather() for key in keys}

    def _sharing_a_scale(self) -> Iterator[list[str]]:
        """The weights that share a scale for the whole tensor: in the forward pass, or as NVFP4 in an engine."""
        modules = self.contents.modules
        if self.layout is not None and self.layout.scheme.rule == "e4m3":
            groups = list(pretrained.joined_by_engines(modules))
        else:
            groups = [
                [f"{name}.{child}" for child in module.sharing()]
                for name, module in modules.items()
                if isinstance(module, Sharer)
            ]
        for names in filter(None, groups):
            if keys := [f"{name}.weight" for name in names if f"{name}.weight" in self.checkpoint.coded]:
                scheme = self._cast(keys[0]).scheme
                if self.layout.scheme.needs_amax or (scheme and scheme.block == TENSOR):  # type: ignore[union-attr]
                    yield keys

    def _cast(self, key: str) -> Cast:
        name, _, attribute = key.rpartition(".")
        return next(cast for cast in casts_of(self.contents.modules[name], name) if attribute in cast.attributes)

    def tensors(
        self, gathered: Iterable[EntryBatch], narrowed: Callable[[str, Tensor], Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        """The file's keys and tensors. `narrowed(key, values)` gives an entry without codes its dtype."""
        written: set[str] = set()
        for batch in gathered:
            first = next(iter(batch))
            if first in self.checkpoint.coded:
                tensors = self._coded(batch)
            elif first in self.checkpoint.renamed:
                tensors = {self.checkpoint.renamed[first]: narrowed(first, batch[first].values())}
            else:
                values = {key: narrowed(key, whole.values()).cpu() for key, whole in batch.items()}
                tensors = pretrained.rearrange(self.model, values)
            if twice := written & tensors.keys():
                raise NotImplementedError(f"{min(twice)} joins weights of several layers; use model.save_pretrained")
            written.update(tensors)
            yield from tensors.items()

    def _coded(self, batch: EntryBatch) -> dict[str, Tensor]:
        assert self.layout is not None
        matrices = encode(self._cast(next(iter(batch))), list(batch.values()), self.layout)
        tensors: dict[str, Tensor] = {}
        for index, key in enumerate(batch):  # either several linears with one matrix each, or one stack
            for part in self.checkpoint.coded[key]:
                tensors |= self.layout.tensors(part.key, matrices[index + part.matrix].rows(part.start, part.stop))
        return tensors


def _by_block(keys: list[str]) -> Iterator[list[str]]:
    """The keys of each numbered block, such as `model.layers.3`, and all other keys."""

    def block(key: str) -> str:
        return match[0] if (match := re.match(r".*?\.\d+\.", key)) else ""

    return (list(group) for _, group in itertools.groupby(sorted(keys, key=block), block))

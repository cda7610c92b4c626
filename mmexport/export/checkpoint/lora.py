"""Merges adapters into a checkpoint's tensors as they are read, in the order given."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from mmexport.export.checkpoint.adapter import REPLACEMENT, ROWS, Adapter, Change
from mmexport.export.checkpoint.expert_lora import by_stored_tensor
from mmexport.export.checkpoint.reader import Checkpoint
from mmexport.graphs.definition import ModelDefinition
from mmexport.graphs.llama import HEADS
from mmexport.runtime.adapters.peft import spellings
from mmexport.runtime.errors import MMExportError


class MergedCheckpoint(Checkpoint):
    """A checkpoint whose tensors are read with LoRA adapters merged in."""

    def __init__(self, base: Checkpoint, definition: ModelDefinition, *adapters: Path) -> None:
        super().__init__(base.weights_folder, base.folder)
        self.base, self.stored = base, dict(base.stored)
        self.adapters = [Adapter(folder) for folder in adapters]
        self._same_modules = definition.same_modules
        self._changes: dict[str, list[tuple[Adapter, Change]]] = {}
        self._rows: tuple[Sequence[int], str] | None = None
        embedding, head = (definition.decoder[n].weights.get("tokens.weight") for n in (0, -1))
        self._tables = [each.name for each in (embedding, head) if each]
        self._is_tied = embedding == head
        if self._is_tied:
            self._store_tied_head(definition)
        self.base_vocabulary = self.vocabulary
        for adapter in self.adapters:
            for name, change in self._changes_of(adapter).items():
                self._add(name, adapter, change)
        self._resize_tables()

    @property
    def vocabulary(self) -> int:
        return self.stored[self._tables[0]].shape[0]

    def tensor(self, name: str) -> torch.Tensor:
        tensor = super().tensor(name)
        for adapter, change in self._changes.get(name, ()):
            try:
                tensor = change.apply(tensor)
            except (RuntimeError, IndexError) as error:
                raise MMExportError(
                    f"the adapter {adapter.folder} does not fit {name} {list(tensor.shape)} "
                    f"({error}): build from the model that it was trained on"
                ) from error
        if self._rows and name == self._tables[0]:
            token_ids, source = self._rows
            tensor = tensor.to(torch.float32, copy=True)
            tensor[list(token_ids)] = self.tensor(source).float()
        return tensor[: self.vocabulary] if name in self._tables else tensor

    def is_adapted(self, name: str) -> bool:
        return bool(self._changes.get(name))

    def embed_tokens_as(self, token_ids: Sequence[int], source: str) -> None:
        """Give tokens the rows of the tensor `source` as embeddings. The head keeps its own."""
        shape = len(token_ids), self.stored[self._tables[0]].shape[1]
        if self.stored[source].shape != shape:
            raise MMExportError(
                f"tensor {source} has shape {list(self.stored[source].shape)}, "
                f"but config.json implies {list(shape)}: use the config that was saved with it"
            )
        self._rows = token_ids, source

    def _stored_name(self, name: str) -> str | None:
        return next((each for each in self.spellings(name) if each in self.stored), None)

    def spellings(self, name: str) -> Iterator[str]:
        return spellings(name, self._same_modules)

    def _store_tied_head(self, definition: ModelDefinition) -> None:
        """List a tied embedding and head separately, since an adapter may untie them."""
        shared, heads = self._tables[0], [f"{name}.weight" for name in HEADS]
        # If only the head is stored, the embedding goes beside the final norm.
        root = definition.decoder[-1].weights["norm.weight"].name.removesuffix("norm.weight")
        head = next((name for name in heads if name in self.stored), heads[0])
        self._tables = [f"{root}embed_tokens.weight", head]
        self.stored |= dict.fromkeys(self._tables, self.stored[shared])

    def _changes_of(self, adapter: Adapter) -> dict[str, Change]:
        """An adapter's changes, by this checkpoint's names."""
        changes: dict[str, Change] = {}
        place = self.stored, self._stored_name, self.stored[self._tables[0]].shape[1]
        version = adapter.config.peft_version
        split = (by_stored_tensor(name, c, *place, version) for name, c in adapter.changes.items())
        for name, change in (pair for each in split for pair in each.items()):
            if (target := self._stored_name(name)) is None:
                if name.endswith(".bias") and self._stored_name(f"{name[:-4]}weight"):
                    raise adapter.unmergeable(f"it adds {name} to a layer without a bias")
                raise MMExportError(
                    f"the adapter {adapter.folder} changes {name}, which this checkpoint lacks: "
                    "build from the model that the adapter was trained on"
                )
            if changes.setdefault(target, change) is not change:
                raise adapter.unmergeable(f"it changes {target} under two names")
        for module in adapter.config.modules_to_save:
            has_it = (any(f".{module}." in f".{n}" for n in c) for c in (self.stored, changes))
            if list(has_it) == [True, False]:
                raise adapter.incomplete(f"{module}, which modules_to_save lists")
        if self._is_tied:
            self._share(changes, *self._tables)
        return changes

    @staticmethod
    def _share(changes: dict[str, Change], embedding: str, head: str) -> None:
        """Give tied tables what peft loads into both: a saved table, and trained tokens."""
        first, second = (changes.setdefault(name, Change()) for name in (embedding, head))
        for source, other in ((first, second), (second, first)):
            if REPLACEMENT in source.parts and not source.is_own_copy:
                other.parts.setdefault(REPLACEMENT, source.parts[REPLACEMENT])
        if ROWS in first.parts and ROWS not in second.parts:
            second.parts[ROWS], second.token_ids = first.parts[ROWS], first.token_ids

    def _add(self, name: str, adapter: Adapter, change: Change) -> None:
        earlier, stored = self._changes.setdefault(name, []), self.stored[name]
        if saved := change.parts.get(REPLACEMENT):
            is_resized = name in self._tables and saved.shape[1:] == stored.shape[1:]
            if saved.shape != stored.shape and not is_resized:
                raise adapter.unmergeable(
                    f"it resizes {name} from {list(stored.shape)} to {list(saved.shape)}"
                )
            starts = (stored, *(c.parts[REPLACEMENT] for _, c in earlier if REPLACEMENT in c.parts))
            if earlier and any(map(saved.equals, starts)):  # peft saves tables that it left alone
                del change.parts[REPLACEMENT]
        for other, before in earlier:
            if _overwrites(change, before):
                raise MMExportError(
                    f"the adapter {adapter.folder} replaces values of {name} that {other.folder} "
                    "changes: if it was trained on top of that one, merge that with peft first, "
                    "and build from the result"
                )
        if change.parts:
            earlier.append((adapter, change))

    def _resize_tables(self) -> None:
        """Follow a resized vocabulary. A table that was not saved can only lose rows."""
        sizes = {
            name: (change.parts[REPLACEMENT].shape[0], adapter)
            for name in self._tables
            for adapter, change in self._changes.get(name, ())
            if REPLACEMENT in change.parts
        }
        if not sizes:
            return
        rows, adapter = max(sizes.values(), key=lambda each: each[0])
        for name in self._tables:
            own, width = self.stored[name].shape
            if (own := sizes[name][0] if name in sizes else own) < rows:
                raise adapter.unmergeable(
                    f"it resizes the vocabulary to {rows:,} tokens, and {name} has only {own:,}"
                )
            self.stored[name] = replace(self.stored[name], shape=(rows, width))


def _overwrites(change: Change, before: Change) -> bool:
    """Whether a change would discard some of an earlier one, and not only add to it."""
    if ROWS in change.parts and REPLACEMENT not in change.parts:
        is_apart = before.parts.keys() <= {ROWS, REPLACEMENT} and ROWS in before.parts
        return not is_apart or bool({*change.token_ids} & {*before.token_ids})
    return REPLACEMENT in change.parts

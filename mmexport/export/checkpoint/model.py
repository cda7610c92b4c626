"""Opens a base model and its adapters as one model, whose config fits its tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from mmexport.export.checkpoint.lora import MergedCheckpoint
from mmexport.export.checkpoint.overlay import Overlay
from mmexport.export.checkpoint.packed import with_packed
from mmexport.export.checkpoint.reader import Checkpoint
from mmexport.graphs.blocks import Weight, weights_of
from mmexport.graphs.definition import Json, ModelDefinition
from mmexport.graphs.families import family_of
from mmexport.runtime.errors import MMExportError


@dataclass(frozen=True)
class OpenModel:
    checkpoint: Checkpoint
    definition: ModelDefinition
    overlay: Overlay | None = None

    def with_tokenizer(self, tokenizer: Tokenizer) -> "OpenModel":
        """Check the adapters' tokens, and apply the embeddings that a family keeps apart."""
        merged, table = self.checkpoint, self.definition.decoder[0].weights["tokens.weight"]
        for adapter, tokens in self.overlay.added_tokens.items() if self.overlay else ():
            _check_tokens(adapter, tokens, tokenizer, table.shape[0])
        if (rows := self.definition.token_rows) is None:
            return self
        if not isinstance(merged, MergedCheckpoint):
            merged = MergedCheckpoint(merged, self.definition)
        ids = {each.content: id_ for id_, each in tokenizer.get_added_tokens_decoder().items()}
        merged.embed_tokens_as([ids[token] for token in rows.tokens], rows.tensor)
        return OpenModel(merged, _define(merged), self.overlay)


@contextmanager
def open_model(folder: Path, adapters: Sequence[Path]) -> Iterator[OpenModel]:
    """The checkpoint's settings can be read inside the block, and its tensors after it too."""
    if not adapters:
        checkpoint = Checkpoint(folder)
        yield OpenModel(checkpoint, _define_base(checkpoint))
        return
    overlay = Overlay(folder, adapters)
    with overlay.folder() as settings:
        base = Checkpoint(folder, settings)
        definition = _define_base(base)
        if overlay.template_source and definition.text.templates:
            raise MMExportError(
                f"the adapter {overlay.template_source} has a chat template of its own, and this "
                "model's prompt is fixed by its authors' code: remove it if training did not use it"
            )
        merged = MergedCheckpoint(base, definition, *adapters)
        config = merged.json("config.json")
        merged.config = with_vocabulary(config, merged.base_vocabulary, merged.vocabulary)
        yield OpenModel(merged, _define(merged), overlay)  # the head may no longer be tied


def with_vocabulary(config: Json, old: int, new: int) -> dict[str, Any]:
    """A copy of a config, resized wherever it states the vocabulary's size."""

    def resized(key: str, value: object) -> object:
        if isinstance(value, dict):
            return with_vocabulary(value, old, new)
        return new if key.endswith("vocab_size") and value == old else value

    return {key: resized(key, value) for key, value in config.items()}


def _weights(definition: ModelDefinition) -> list[Weight]:
    return weights_of([step for each in definition.components.values() for step in each])


def _define(checkpoint: Checkpoint) -> ModelDefinition:
    definition = family_of(checkpoint.config)(checkpoint)
    checkpoint.check_tensors(_weights(definition), definition.unused_tensors)
    return definition


def _define_base(checkpoint: Checkpoint) -> ModelDefinition:
    define = family_of(checkpoint.config)
    checkpoint.stored = with_packed(checkpoint.config, checkpoint.stored)

    def missing(tensors: dict[str, Any]) -> int:
        checkpoint.stored = dict(tensors)
        wanted = {name for each in _weights(define(checkpoint)) for name in each.sources if name}
        return len(wanted - checkpoint.stored.keys())

    # A trainer that holds the model as an attribute puts that before every name.
    if shorter := list(_without_prefixes(checkpoint.stored)):
        checkpoint.stored = min([checkpoint.stored, *shorter], key=missing)
    return _define(checkpoint)


def _without_prefixes(tensors: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The tensors without the first part that all their names share, then the second, and so on."""
    while len({name.partition(".")[0] for name in tensors}) == 1 and len(tensors) > 1:
        yield (tensors := {name.partition(".")[2]: each for name, each in tensors.items()})


def _check_tokens(adapter: Path, tokens: Json, tokenizer: Tokenizer, vocabulary: int) -> None:
    if lost := [token for token, id_ in tokens.items() if tokenizer.token_to_id(token) != id_]:
        raise MMExportError(
            f"the adapter {adapter} has added tokens ({', '.join(lost[:3])}) that the tokenizer "
            "lacks or numbers differently: save the whole tokenizer beside it with save_pretrained"
        )
    if new := [token for token, id_ in tokens.items() if id_ >= vocabulary]:
        raise MMExportError(
            f"the adapter {adapter} has added tokens ({', '.join(new[:3])}) past the embedding's "
            f"{vocabulary:,} rows: save it again with save_embedding_layers=True"
        )

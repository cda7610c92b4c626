"""Altering a checkpoint, and what a build then reads from it."""

import codecs
import hashlib

import pytest

from mmexport import MMExportError
from mmexport.export.portable.source_model import read_source
from mmexport.graphs.blocks import weights_of
from mmexport.runtime.bundle.manifest import Source
from tests.helpers.support import edit_json

COMMIT = "c" * 40


def read(model, **options):
    return read_source(Source(model=str(model), **options))


def refusal(model, **options):
    with pytest.raises(MMExportError) as caught:
        read(model, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def essence(model):
    """All that a build takes from a checkpoint, without the tensors' names."""
    definition, text = model.definition, model.text
    steps = [step for each in definition.components.values() for step in each]
    tensors = [model.checkpoint.tensor(n) for w in weights_of(steps) for n in w.sources if n]
    return {
        "weights": [hashlib.sha1(t.float().numpy().tobytes()).hexdigest() for t in tensors],
        "shapes": [getattr(step.block, "shape", None) for step in steps],
        "specs": (definition.media, definition.positions, definition.max_context),
        "text": (text.prompt, text.sampling, text.tokenizer.to_str()),
    }


def setting(place, **fields):
    """`place` is a file's stem, and then keys inside it."""
    stem, *keys = place.split(":")

    def change(part):
        for key in keys:
            part = part.setdefault(key, {})
        part.update(fields)

    def apply(folder):
        path = folder / f"{stem}.json"
        if not path.exists():
            path.write_text("{}")
        edit_json(path, change)

    return apply


def with_boms(folder):
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())


def with_only(*names):
    def change(folder):
        for path in folder.glob("model*"):
            path.unlink()
        for name in names:
            (folder / name).write_bytes(b"never opened")

    return change

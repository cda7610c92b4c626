"""A damaged bundle is named as such, with a remedy that works."""

import json

import pytest

from mmexport import MMExportError, Pipeline
from mmexport.export.auto_build import cached_bundle
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.options import LoadOptions
from tests.helpers.support import copy_of, edit_json, error_of, mmexport


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "manifest.json").unlink(), "is not a bundle"),
        (lambda folder: (folder / "decoder.weights").unlink(), "decoder.weights is missing"),
        (lambda folder: (folder / "tower.cpu.onnx").write_text("x"), "tower.cpu.onnx is damaged"),
        (lambda folder: (folder / "manifest.json").write_text(""), "manifest.json is damaged"),
        (lambda folder: (folder / "tokenizer.json").write_text("x"), "tokenizer.json is damaged"),
        (
            lambda folder: edit_json(
                folder / "manifest.json", lambda m: m.update(format_version=2)
            ),
            "format 2.*upgrade",
        ),
        (
            lambda folder: edit_json(
                folder / "manifest.json", lambda m: m["tower"].update(weights="../elsewhere")
            ),
            "damaged .tower.weights",
        ),
    ],
)
def test_a_damaged_bundle_names_the_file(bundle, tmp_path, damage, message):
    folder = copy_of(bundle("qwen2_vl").folder, tmp_path)
    damage(folder)
    with pytest.raises(MMExportError, match=message):
        Pipeline(folder, target="cpu")


@pytest.mark.parametrize("field", ["weights", "name"])
@pytest.mark.parametrize("name", ["../outside", "/tmp/outside", "..", "a/../../b"])
def test_a_manifest_cannot_name_a_file_outside_its_folder(bundle, tmp_path, field, name):
    (tmp_path / "manifest.json").write_bytes(bundle("idefics3").file("manifest.json").read_bytes())
    edit_json(tmp_path / "manifest.json", lambda fields: fields["tower"].update({field: name}))
    with pytest.raises(MMExportError, match=f"damaged .tower.{field}"):
        Bundle.open(tmp_path)


@pytest.mark.parametrize("name", ["decoder.weights", "tower.cpu.onnx", "tokenizer.json"])
def test_one_changed_bit_in_a_bundle_is_named(bundle, tmp_path, name):
    path = copy_of(bundle("idefics3").folder, tmp_path) / name
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(MMExportError, match=f"{name} is damaged"):
        Pipeline(path.parent, target="cpu")


@pytest.mark.slow
def test_a_changed_number_in_the_manifest_warns_and_fails_verify(bundle, tmp_path):
    folder = copy_of(bundle("qwen2_vl").folder, tmp_path)
    path = folder / "manifest.json"
    fields = json.loads(path.read_bytes())
    path.write_text(json.dumps(fields, indent=4, sort_keys=True), newline="\r\n")
    assert not Bundle.open(folder).manifest_has_changed
    fields["sampling"]["top_k"] += 1
    path.write_text(json.dumps(fields))
    assert "manifest.json is damaged or was edited" in mmexport("inspect", folder).stderr
    assert "manifest.json is damaged" in error_of(mmexport("verify", folder, "--target", "cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("command", [["run", "--prompt", "Say."], ["build"]])
def test_a_bundle_without_its_manifest_is_not_taken_for_a_checkpoint(bundle, tmp_path, command):
    ((folder := copy_of(bundle("qwen2_vl").folder, tmp_path)) / "manifest.json").unlink()
    assert "no manifest.json from mmexport: copy" in error_of(mmexport(*command, folder))


def test_a_damaged_bundle_in_the_cache_is_built_again(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("MMEXPORT_CACHE", str(tmp_path))
    arguments = Source(model=str(checkpoint("idefics3"))), LoadOptions(target="cpu"), print
    weights = cached_bundle(*arguments) / "decoder.weights"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-1])
    assert (cached_bundle(*arguments) / weights.name).read_bytes() == whole

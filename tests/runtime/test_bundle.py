"""A damaged bundle is named as such, with a remedy that works. One in use can be overwritten."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import pytest

from mmexport import MMExportError, Pipeline, Tower
from mmexport.export import workspace
from mmexport.export.auto_build import cached_bundle
from mmexport.export.options import BuildOptions
from mmexport.export.rebuild import rebuild
from mmexport.runtime.backends.ort import OrtBackend
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.options import LoadOptions
from tests import ROOT
from tests.helpers.support import CAT, ask, copy_of, edit_json, error_of, mmexport, mmexport_here

SMALLEST = ROOT / "tests" / "released" / "format-1"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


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
                folder / "manifest.json", lambda m: m.update(format_version=3)
            ),
            "format 3.*upgrade",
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
def test_a_changed_number_in_the_manifest_is_refused_until_a_build_records_it(tmp_path):
    path = copy_of(SMALLEST, tmp_path) / "manifest.json"
    fields = json.loads(path.read_bytes())
    path.write_text(json.dumps(fields, indent=4, sort_keys=True), newline="\r\n")
    Bundle.open(path.parent)
    fields["sampling"]["max_new_tokens"] = 2
    path.write_text(json.dumps(fields))
    for use in (Pipeline, partial(mmexport_here, "inspect"), partial(mmexport_here, "verify")):
        with pytest.raises(MMExportError, match=r"manifest\.json is damaged or was edited"):
            use(path.parent)
    mmexport_here("build", path.parent)
    assert len(Pipeline(path.parent).generate(ask("Say."), ignore_eos=True).token_ids) == 2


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


@on_linux
@pytest.mark.parametrize("mode", ["r+b", "wb"], ids=["as rsync --inplace", "as cp"])
def test_files_written_over_a_loaded_bundle_change_nothing(bundle, tmp_path, monkeypatch, mode):
    monkeypatch.delattr("os.memfd_create", raising=False)  # as in conda's Python
    original = bundle("qwen2_vl").folder
    folder = copy_of(original, tmp_path / "a\nname")

    def load(folder):
        return Pipeline(folder, target="cpu"), Tower(folder, backend="cpu")

    def results(pipeline, tower):
        answer = pipeline.generate(ask("Say.", CAT), max_new_tokens=4, logprobs=2)
        return answer.text, answer.logprobs, tower([CAT])[0].rows.tolist()

    unused = load(folder)
    for path in folder.iterdir():
        size = path.stat().st_size
        with path.open(mode) as file:
            file.write(bytes(size))
    assert results(*unused) == results(*load(original))
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()  # a shorter file would kill


@on_linux
def test_a_writer_has_to_wait_while_a_file_is_loaded(tmp_path, monkeypatch):
    weights = copy_of(SMALLEST, tmp_path) / "tower.weights"
    open_session, tries = OrtBackend.open_session, []

    def with_a_writer(*arguments):
        with pytest.raises(BlockingIOError) as refusal:
            os.open(weights, os.O_WRONLY | os.O_NONBLOCK)
        tries.append(refusal)
        return open_session(*arguments)

    monkeypatch.setattr(OrtBackend, "open_session", with_a_writer)
    tower = Tower(weights.parent)
    os.close(os.open(weights, os.O_WRONLY | os.O_NONBLOCK))
    assert (len(tries), tower.backend) == (1, "cpu")


def test_a_file_that_changes_between_its_check_and_its_use_is_refused(tmp_path, monkeypatch):
    folder, open_session = copy_of(SMALLEST, tmp_path), OrtBackend.open_session

    def with_another_graph(*arguments):
        graph = folder / "tower.cpu.onnx"
        (folder / "new").write_bytes(graph.read_bytes().replace(b"mmexport", b"MMEXPORT", 1))
        (folder / "new").replace(graph)
        return open_session(*arguments)

    monkeypatch.setattr(OrtBackend, "open_session", with_another_graph)
    with pytest.raises(MMExportError, match=r"tower\.cpu\.onnx is damaged"):
        Tower(folder)


@pytest.mark.slow
def test_a_copy_of_a_read_only_bundle_is_writable_and_a_rebuild_keeps_permissions(tmp_path):
    source, copy = copy_of(SMALLEST, tmp_path), tmp_path / "new"
    (source / "notes").mkdir()
    (source / "notes" / "card.md").write_text("ours")
    for path in (*source.rglob("*"), source):
        path.chmod(0o555 if path.is_dir() else 0o444)
    rebuild(source, copy, BuildOptions(), print)
    assert all(path.stat().st_mode & 0o200 for path in (copy, copy / "notes"))
    assert (copy / "notes" / "card.md").read_text() == "ours"
    for path in (*copy.iterdir(), copy):
        path.chmod(0o750)
    rebuild(copy, None, BuildOptions(), print)
    assert {path.stat().st_mode & 0o777 for path in (*copy.iterdir(), copy)} == {0o750}
    assert {path.name for path in tmp_path.iterdir()} == {"copy", "new"}


def test_a_write_protected_bundle_is_not_replaced(monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may write anywhere
    with pytest.raises(MMExportError, match="is write-protected"):
        workspace.check_destination(SMALLEST)

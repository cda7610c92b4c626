"""What `build` refuses, and what it never harms."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import onnx_ir as ir
import pytest
import torch
from filelock import FileLock

from mmexport import MMExportError, Pipeline
from mmexport.export import workspace as export_workspace
from mmexport.export.build import build
from mmexport.export.options import BuildOptions
from mmexport.export.rebuild import rebuild
from mmexport.export.verify.probes import check_probes
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.enums import Precision, Target
from tests.helpers import checkpoints, published, source_model
from tests.helpers.support import (
    CAT,
    ask,
    contents,
    edit_json,
    error_of,
    merge_shards,
    mmexport,
    photo,
)

pytestmark = pytest.mark.slow

TEXT_ONLY = "{% for each in messages %}{{ each.role + each.content }}{% endfor %}"


def first_shard(folder):
    return min(folder.glob("*.safetensors"))


def with_config(change):
    return lambda folder: edit_json(folder / "config.json", change)


def with_text_config(**fields):
    return with_config(lambda config: config["text_config"].update(fields))


def with_tensors(change):
    return lambda folder: merge_shards(folder, change)


def build_for_cpu(source, destination, precision=None):
    return build(
        Source(model=str(source)), destination, BuildOptions([Target.CPU], precision), print
    )


@pytest.fixture
def earlier(bundle, tmp_path):
    return shutil.copytree(bundle("idefics3").folder, tmp_path / "out" / "bundle")


def test_a_bad_checkpoint_gives_one_message_and_spares_the_bundle(source, earlier):
    before = contents(earlier)
    first_shard(source).unlink()
    assert "missing shard model-00001-of-" in error_of(mmexport("build", source, "-o", earlier))
    assert contents(earlier) == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (with_config(lambda c: c.update(model_type="llava_next")), "unknown architecture"),
        (with_tensors(lambda t: t.pop("model.norm.weight")), "missing tensor model.norm.weight"),
        (with_tensors(lambda t: t.update(extra=torch.ones(2))), "left-over tensor extra"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "processor_config.json").unlink(), "no preprocessor_config"),
        (lambda folder: (folder / "chat_template.jinja").unlink(), "no chat template"),
        (lambda f: (f / "chat_template.jinja").write_text(""), "no place for media"),
        (lambda f: (f / "chat_template.jinja").write_text(TEXT_ONLY), "no place for media"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer"),
        (lambda f: first_shard(f).write_bytes(first_shard(f).read_bytes()[:-9]), "not a whole"),
        (with_config(lambda c: c.update(quantization_config={})), "already quantised"),
        (with_text_config(intermediate_size=100), r"has shape \[112, 96\].*implies \[100, 96\]"),
        (with_text_config(use_sliding_window=True), "use_sliding_window"),
        (with_text_config(rope_parameters={"rope_type": "yarn"}), "rope_type is 'yarn'"),
        (with_text_config(hidden_act="relu2"), "hidden_act"),
        (with_tensors(lambda t: t.pop("lm_head.weight")), "missing tensor lm_head.weight"),
        (
            with_tensors(lambda t: t["visual.merger.ln_q.bias"].fill_(torch.nan)),
            "ln_q.bias holds NaN",
        ),
        (with_tensors(lambda t: t["visual.merger.ln_q.bias"].fill_(1e5)), "beyond fp16"),
        (
            with_tensors(lambda t: t["visual.blocks.0.norm2.weight"].fill_(6e4)),
            "tower produced NaN",
        ),
    ],
)
def test_what_would_change_the_answers_is_refused(source, earlier, damage, message):
    before = contents(earlier)
    damage(source)
    with pytest.raises(MMExportError, match=message):
        build_for_cpu(source, earlier, Precision.FP16)
    assert contents(earlier) == before
    assert list(earlier.parent.iterdir()) == [earlier]


def test_cpu_with_bf16_is_refused(source, tmp_path):
    with pytest.raises(MMExportError, match="cpu target cannot run bf16"):
        build_for_cpu(source, tmp_path / "bundle", Precision.BF16)


def test_a_folder_that_is_not_a_bundle_is_left_alone(source):
    (source / "manifest.json").write_text('{"name": "another tool"}')
    before = contents(source)
    with pytest.raises(MMExportError, match="is not a bundle"):
        build_for_cpu(source, source)
    assert contents(source) == before


def test_a_wrong_lowering_fails_the_probes_and_spares_the_bundle(source, earlier, monkeypatch):
    def lose_the_epsilon(model):
        for node in model.graph:
            if node.op_type == "RMSNormalization":
                node.attributes["epsilon"] = ir.AttrFloat32("epsilon", 0.1)

    before = contents(earlier)
    monkeypatch.setattr("mmexport.export.lowering.cpu.fuse_attention", lose_the_epsilon)
    with pytest.raises(MMExportError, match="discarded, because decoder probe, cpu: FAILED"):
        build_for_cpu(source, earlier)
    assert contents(earlier) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_killed_build_spares_the_bundle(source, earlier, number):
    before = contents(earlier)
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    command = [sys.executable, "-m", "mmexport", "build", source, "-o", earlier]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=listen) as process:
        assert any("tracing the tower" in line for line in process.stderr)
        process.send_signal(number)
    assert process.returncode != 0
    assert contents(earlier) == before
    assert list(earlier.parent.glob("**/manifest.json")) == [earlier / "manifest.json"]
    if number != signal.SIGKILL:
        assert list(earlier.parent.iterdir()) == [earlier]


def test_a_full_disk_spares_the_bundle_and_leaves_nothing(source, earlier):
    before, limits = contents(earlier), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (700_000, limits[1]))
    try:
        with pytest.raises(MMExportError, match=r"cannot finish .* make room"):
            build_for_cpu(source, earlier)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(earlier) == before
    assert list(earlier.parent.iterdir()) == [earlier]


def test_what_killed_builds_of_other_bundles_left_is_swept(tmp_path):
    for name in ("new", "stale", "bare", "running"):
        for file in (
            "scratch/large",
            "kept/tower.weights",
            *["kept/tower.json"] * (name != "bare"),
        ):
            (path := tmp_path / f".{name}.building" / file).parent.mkdir(
                parents=True, exist_ok=True
            )
            path.touch()
    os.utime(tmp_path / ".stale.building" / "kept", (0, 0))
    with (
        FileLock(tmp_path / ".running.building" / "lock"),
        export_workspace.staged(tmp_path / "b", print),
    ):
        pass
    left = {path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*/*/")}
    assert left == {".new.building/kept", ".running.building/kept", ".running.building/scratch"}


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_finished_folder_replaces_the_old_one_whole(earlier, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(export_workspace, "_exchange", lambda *_: False)
    (earlier / "README.md").write_bytes(b"mine")
    with export_workspace.staged(earlier, print) as workspace:
        (workspace.bundle / "new").write_bytes(b"1")
    assert contents(earlier) == {"new": b"1", "README.md": b"mine"}
    assert list(earlier.parent.iterdir()) == [earlier]


def test_a_refused_rebuild_spares_what_an_interrupted_build_kept(earlier):
    (kept := earlier.with_name(".bundle.building") / "kept").mkdir(parents=True)
    (kept / "tower.json").touch()
    with pytest.raises(MMExportError, match="another --dtype"):
        rebuild(earlier, None, BuildOptions(precision=Precision.FP16), print)
    assert (kept / "tower.json").exists()


def test_replacing_the_current_folder_says_how_to_see_the_new_one(earlier, monkeypatch, capsys):
    monkeypatch.chdir(earlier)
    with export_workspace.staged(earlier, print):
        pass
    assert "run `cd .`" in capsys.readouterr().out


def test_one_fp32_file_with_newer_names_and_a_stale_tie_flag(
    source, checkpoint, tmp_path, monkeypatch
):
    def rename(tensors):
        for name in list(tensors):
            newer = name.replace("model.", "model.language_model.").replace(
                "visual.", "model.visual."
            )
            tensors[newer] = tensors.pop(name).float()

    merge_shards(source, rename)
    edit_json(source / "config.json", lambda config: config.update(tie_word_embeddings=True))
    (tmp_path / "bundle").mkdir()
    monkeypatch.chdir(tmp_path / "bundle")
    built, _ = build_for_cpu(source, Path())
    monkeypatch.chdir(tmp_path)
    messages = ask("Say.", photo(CAT))
    expected = source_model.answer(checkpoint("qwen2_vl"), messages, 8)
    assert (
        Pipeline(built.folder).generate(messages, max_new_tokens=8).token_ids == expected.token_ids
    )


def test_a_model_above_2_gib_is_built_moved_and_loaded(tmp_path):
    (folder := tmp_path / "large").mkdir()
    checkpoints.qwen2_vl(folder, {"vocab_size": 2_900_000}, save=published.save_streamed)
    built, _ = build_for_cpu(folder, tmp_path / "bundle")
    assert built.file("decoder.weights").stat().st_size > 2**31
    moved = built.folder.rename(tmp_path / "moved")
    (check,) = [*check_probes(Bundle.open(moved), [Target.CPU])][1:]
    assert (check.subject, check.verdict) == ("decoder probe, cpu", "passed")
    _, checks = rebuild(moved, None, BuildOptions([Target.TENSORRT], engines=False), print)
    assert "decoder probe, tensorrt graph on the CPU: passed" in "\n".join(map(str, checks))
    shutil.rmtree(tmp_path)

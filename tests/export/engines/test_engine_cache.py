"""Engines are reused only when nothing has changed, and no interruption harms a bundle."""

import os
import random
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from mmexport import MMExportError
from mmexport.export.build import build
from mmexport.export.engines import builder
from mmexport.export.engines import cache as engines_cache
from mmexport.export.options import BuildOptions, LimitOptions
from mmexport.export.plan.limits import with_limits
from mmexport.export.rebuild import rebuild
from mmexport.export.verify.probes import check_probes
from mmexport.runtime.backends.cuda import Gpu
from mmexport.runtime.bundle.components import ExportInfo
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.disk_cache import digest_of
from mmexport.runtime.enums import Precision, Target
from mmexport.runtime.runners.tolerances import Verdict
from tests.helpers.executions import RTX
from tests.helpers.support import contents, copy_of, merge_shards

pytestmark = pytest.mark.slow

OPTIONS = BuildOptions([RTX], Precision.FP16, LimitOptions(64))
WORK = ("writing", "tracing", "recording", "building")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRT_CACHE_PATH", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(bundle, tmp_path):
    return copy_of(bundle("qwen2_vl", "fp16").folder, tmp_path)


def work_done(run, *arguments):
    said = []
    run(*arguments, said.append)
    return [line for line in said if line.startswith(WORK)]


def start(folder, *options):
    command = [sys.executable, "-m", "mmexport", "build", folder, "--target", RTX, *options]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(list(map(str, command)), **streams)


def assert_whole(folder):
    opened = Bundle.open(folder)
    for component in opened.manifest.components:
        for stage in component.targets[RTX]:
            assert digest_of(opened.file(stage.engine.file)) == stage.engine.digest
    assert sum(check.verdict == Verdict.PASSED for check in check_probes(opened, [RTX])) >= 2
    return opened.manifest


def test_the_key_covers_all_that_an_engine_depends_on(folder, monkeypatch):
    built = Bundle.open(folder)
    manifest, decoder = built.manifest, built.manifest.decoder
    job = builder.EngineJob(built, RTX, decoder, decoder.targets[RTX][0])
    assert job.key == job.stage.engine.key  # wherever the bundle has moved to
    other_weights = decoder.model_copy(
        update={"export": ExportInfo(digests={decoder.weights: "0"})}
    )
    wider = with_limits(manifest, LimitOptions(700, 4)).decoder.profiles
    keys = [
        job.key,
        replace(job, stage=decoder.targets[Target.CPU][0]).key,
        replace(job, component=other_weights).key,
        replace(job, stage=job.stage.model_copy(update={"profiles": tuple(wider.items())})).key,
        replace(job, bundle=Bundle(folder, manifest.model_copy(update={"precision": "bf16"}))).key,
    ]
    for version, target, name, capability in [
        ("1.8", RTX, "A", 86),
        ("1.8", RTX, "A", 75),
        ("1.8", Target.TENSORRT, "A", 86),
        ("1.8", Target.TENSORRT, "B", 86),
    ]:
        monkeypatch.setattr(builder, "builder_version", lambda _, v=version: v)
        gpu = Gpu(name, capability, "", 0)
        monkeypatch.setattr(builder, "find_gpu", lambda _, found=gpu: found)
        keys.append(replace(job, target=target).key)
    assert len(set(keys)) == len(keys)


def test_only_what_has_changed_is_made_again(checkpoint, tmp_path, cache, monkeypatch):
    source, output = copy_of(checkpoint("qwen2_vl"), tmp_path), tmp_path / "bundle"
    arguments = (Source(model=str(source)), output)
    first = work_done(build, *arguments, OPTIONS)
    assert len(first) == 8
    before = contents(output)
    assert work_done(build, *arguments, OPTIONS) == []
    assert contents(output) == before
    assert all("checked before" in c.detail for c in rebuild(output, None, OPTIONS, print)[1][2:])
    longer = replace(OPTIONS, limits=LimitOptions(64, max_batch=3))
    assert work_done(build, *arguments, longer) == [first[-1]]
    assert work_done(build, *arguments, OPTIONS) == []  # from the cache, since the bundle lost it

    # Same name, same size and same time: only the content tells.
    merge_shards(source)
    assert work_done(build, *arguments, OPTIONS) == first[:-2]
    shard = source / "model.safetensors"
    times = shard.stat().st_atime_ns, shard.stat().st_mtime_ns
    merge_shards(source, lambda tensors: tensors["model.norm.weight"].mul_(2))
    os.utime(shard, ns=times)
    assert work_done(build, *arguments, OPTIONS) == [*first[:-2], first[-1]]

    with (output / "tower.tensorrt-rtx.engine").open("r+b") as file:  # and with it, the cache's
        file.write(b"damage")
    assert work_done(rebuild, output, None, OPTIONS) == [first[-2]]
    entries = set(cache.rglob("*"))
    monkeypatch.setenv("TRT_CACHE_ENABLED", "0")
    assert work_done(rebuild, output, None, OPTIONS) == first[-2:]
    assert set(cache.rglob("*")) == entries


@pytest.mark.parametrize(
    ("stop_at", "next_work"),
    [
        ("tracing the decoder", "writing the decoder's weights"),
        ("building the tensorrt-rtx engine for decoder", None),
    ],
)
def test_an_interrupted_build_resumes_at_the_next_component(
    checkpoint, tmp_path, stop_at, next_work
):
    def interrupt(message):
        if message == stop_at:
            raise KeyboardInterrupt

    arguments = (Source(model=str(checkpoint("qwen2_vl"))), tmp_path / "bundle", OPTIONS)
    with pytest.raises(KeyboardInterrupt):
        build(*arguments, interrupt)
    assert not (tmp_path / "bundle").exists()
    assert work_done(build, *arguments)[0] == (next_work or stop_at)
    assert_whole(tmp_path / "bundle")
    assert list(tmp_path.glob(".*")) == []


def test_a_builder_that_runs_out_of_memory_loses_no_export(checkpoint, tmp_path, monkeypatch):
    arguments = (Source(model=str(checkpoint("qwen2_vl"))), tmp_path / "bundle")
    with monkeypatch.context() as patch:
        patch.setattr(builder, "_run_worker", lambda *_: (-signal.SIGKILL, ""))
        with pytest.raises(MMExportError, match="died of SIGKILL"):
            build(*arguments, OPTIONS, print)
    work = work_done(build, *arguments, replace(OPTIONS, stages=2))
    assert [line.split()[0] for line in work] == ["building"] * 3


def test_a_cache_inside_the_bundle_is_refused(folder, monkeypatch):
    monkeypatch.setenv("TRT_CACHE_PATH", str(folder / "cache"))
    with pytest.raises(MMExportError, match="set TRT_CACHE_PATH to another folder"):
        rebuild(folder, None, OPTIONS, print)


def test_killing_a_build_at_random_points_leaves_the_old_bundle_or_the_new(folder):
    """Each build gets further, as it resumes, so the kills reach every part of it."""
    chance, before = random.Random(0), contents(folder)
    for lines in (1, 3, 3, 4, 4, 5, 5, 5):
        with start(folder, "--max-context", 128, "--max-image-tokens", 8) as process:
            for _ in range(lines):
                process.stderr.readline()
            time.sleep(chance.expovariate(3))
            process.send_signal(signal.SIGKILL)
        assert assert_whole(folder).limits.max_context == 128 or contents(folder) == before
    with start(folder, "--max-context", 128, "--max-image-tokens", 8) as process:
        assert process.communicate() and process.returncode == 0  # noqa: PT018
    assert assert_whole(folder).limits.max_context == 128
    assert list(folder.parent.glob(".*")) == []


def test_racing_builds_take_turns_and_build_each_engine_once(folder, tmp_path):
    other = tmp_path / "other"
    racers = [
        start(folder, "--max-batch", 4),
        start(folder, "--max-batch", 4, "--tower-stages", 2),
        start(copy_of(folder, tmp_path / "third"), "--max-batch", 4, "-o", other),
    ]
    logs = "".join(racer.communicate()[1] for racer in racers)
    assert [racer.returncode for racer in racers] == [0] * 3, logs
    assert logs.count("building the tensorrt-rtx engine for decoder") == 1
    assert len(assert_whole(folder).tower.targets[RTX]) == 2  # whichever came last
    assert assert_whole(other).limits.max_batch == 4
    assert list(tmp_path.glob(".*")) == []


def test_a_timing_cache_is_kept_only_from_a_build_that_succeeded(tmp_path):
    def build_with(name, content, identity="a GPU"):
        with engines_cache.timing_cache(tmp_path / name, identity) as path:
            found = path.exists() and path.read_bytes()
            path.write_bytes(content)
            if content == b"half":
                raise KeyboardInterrupt
        return found

    assert not build_with("first", b"one")
    with pytest.raises(KeyboardInterrupt):
        build_with("killed", b"half")
    assert build_with("second", b"two") == b"one"
    assert not build_with("elsewhere", b"three", "another GPU")


def test_a_cache_that_cannot_be_written_names_the_settings(folder, cache):
    cache.write_text("a file")
    with pytest.raises(MMExportError, match=r"TRT_CACHE_PATH.*TRT_CACHE_ENABLED=0"):
        rebuild(folder, None, OPTIONS, print)

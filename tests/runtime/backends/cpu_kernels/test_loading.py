"""Compiling and caching the kernels, and running without them."""

import os
import subprocess

import pytest

from mmexport import MMExportError, Pipeline
from mmexport.diagnostics.doctor import diagnosis
from mmexport.runtime.backends import cpu_kernels
from mmexport.runtime.backends.cpu_kernels import Kernels, find_kernels
from tests.helpers.support import CAT, ask, needs_kernels

pytestmark = needs_kernels


@pytest.fixture
def afresh(monkeypatch, tmp_path):
    """Finds the kernels as a new process would, and says whether it had to compile them."""
    (sources := tmp_path / "sources").mkdir()
    (sources / "small.c").write_text("int answer = 42;")
    monkeypatch.setattr(cpu_kernels, "_FOLDER", sources)
    monkeypatch.setattr(cpu_kernels, "_loaded", cpu_kernels._loaded.__wrapped__)
    monkeypatch.setenv("MMEXPORT_CACHE", str(tmp_path / "cache"))
    run, commands = subprocess.run, []
    monkeypatch.setattr(subprocess, "run", lambda c, **k: commands.append(c) or run(c, **k))

    def compiles():
        commands.clear()
        assert isinstance(find_kernels(), Kernels)
        return any("-shared" in command for command in commands)

    return compiles


def test_they_are_compiled_again_only_for_other_sources_or_options(afresh, monkeypatch, tmp_path):
    assert (afresh(), afresh()) == (True, False)
    (tmp_path / "sources" / "small.h").write_text("// new")
    assert (afresh(), afresh()) == (True, False)
    monkeypatch.setenv("CC", "env cc -march=haswell")
    assert (afresh(), afresh()) == (True, False)


def test_a_damaged_library_is_never_loaded(afresh, tmp_path):
    afresh()
    (cached,) = tmp_path.glob("cache/*/cpu-kernels/*")
    cached.write_bytes(cached.read_bytes()[:5000])
    assert (afresh(), afresh()) == (True, False)


def test_a_library_that_another_user_wrote_is_never_loaded(afresh, monkeypatch):
    someone_else = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: someone_else)
    assert (afresh(), afresh()) == (True, True)


def test_they_need_no_cache(afresh, monkeypatch, tmp_path):
    monkeypatch.setenv("TRT_CACHE_ENABLED", "0")
    assert afresh()
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("variable", "value", "reason", "warnings"),
    [
        ("CC", "no-such-compiler", "there is no C compiler named no-such-compiler", 1),
        ("CC", "cc -include no-such.h", "cc -include no-such.h failed (", 1),
        ("CC", "cc -march=nehalem", "they need a CPU with AVX2", 0),
        ("MMEXPORT_CPU_KERNELS", "0", "MMEXPORT_CPU_KERNELS turns them off", 0),
    ],
)
def test_without_them_a_bundle_gives_the_same_answer(
    bundle, monkeypatch, logged, variable, value, reason, warnings
):
    folder, messages = bundle("qwen2_vl").folder, ask("What is this?", CAT)
    expected = Pipeline(folder).generate(messages, max_new_tokens=8).token_ids
    assert "cpu: runs, with mmexport's kernels for AVX" in "".join(diagnosis())
    monkeypatch.setenv(variable, value)
    monkeypatch.setattr(Kernels, "reading", None)
    assert Pipeline(folder).generate(messages, max_new_tokens=8).token_ids == expected
    assert f"cpu: runs, without mmexport's kernels: {reason}" in "".join(diagnosis())
    assert logged().count(reason) == warnings


def test_kernels_that_the_build_never_ran_must_pass_the_probes(bundle, monkeypatch, tmp_path):
    """As if this machine's compiler had a fault."""
    folder = bundle("qwen2_vl").folder
    (fault := tmp_path / "fault.h").write_text("#include <math.h>\n#define sqrtf(x) (x)\n")
    monkeypatch.setenv("CC", f"cc -include {fault}")
    with pytest.raises(MMExportError, match="wrong results on this CPU"):
        Pipeline(folder)

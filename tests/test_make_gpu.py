"""`make gpu`, rehearsed over the stand-ins. Nothing here judges a time."""

import json
import os
import subprocess
import sys
from functools import partialmethod
from pathlib import Path

import numpy as np
import pytest

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import backend, checks, environment, report, steps
from benchmarks.gpu.steps import Outcome, Steps
from mmexport.export.verify.reference import Reference
from mmexport.runtime.backends import cuda, extras
from mmexport.runtime.backends.cuda import Gpu
from mmexport.runtime.enums import Target
from mmexport.runtime.inputs.messages import read_messages
from mmexport.runtime.runners.decoder import DecoderRunner
from tests.helpers import source_model
from tests.helpers.support import CAT, ask, photo
from tests.stand_ins import driver_library, rehearsal

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(cuda.find_gpu()), reason="this machine has a GPU"),
]

QUESTION = ask("Describe this image in detail.", photo(CAT))


@pytest.fixture
def job(tmp_path):
    return command.job_of(command.parse_arguments(["--runs", "1"]), tmp_path)


@pytest.fixture
def rehearsed(monkeypatch, tmp_path):
    """The steps that need torch run in this process, which has imported it and shares traces."""
    for name, value in rehearsal.environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(extras, "DRIVER_LIBRARY", str(tmp_path / "libcuda.so.1"))
    monkeypatch.setattr(Reference, "__init__", partialmethod(rehearsal.on_cpu, Reference.__init__))
    monkeypatch.setattr(steps.logging.getLogger("mmexport"), "handlers", [])
    run = Steps.run

    def here_or_apart(self, name, words):
        if name not in (report.EXPORT, report.BASELINE):
            return run(self, name, words)
        steps.work(*json.loads(words[-1]))
        return Outcome(name)

    monkeypatch.setattr(Steps, "run", here_or_apart)


@pytest.mark.usefixtures("rehearsed")
def test_a_backend_that_crashes_hides_no_other(checkpoint, monkeypatch, tmp_path):
    monkeypatch.setenv(rehearsal.CRASHES, "tensorrt")
    source, output = str(checkpoint("idefics3")), tmp_path / "output"
    options = ["--checkpoint", source, "--output", str(output), "--new-tokens", "4", "--runs", "1"]
    assert command.main([*options, "--backend", "tensorrt", "--backend", "tensorrt-rtx"]) == 1
    text = (output / "report.md").read_text(encoding="utf-8")
    assert text.startswith("# make gpu\n")
    assert "0: Stand-in GPU, SM89" in text
    assert "| tensorrt 1024 | **FAILED**: its process died of SIGABRT |" in text
    assert "Fatal Python error: Aborted" in text
    rows = [line.split(" | ") for line in text.splitlines() if " tok/s " in line]
    assert [row[0] for row in rows] == [
        "| transformers",
        "| tensorrt-rtx 1024",
        "| tensorrt-rtx 8192",
    ]
    assert all("%" in cell for row in rows for cell in row[-2:])
    for subject in ("decoder probe, tensorrt-rtx", "logits, batch 1", "logits, batch 16"):
        assert text.count(f"- {subject}: passed") == 2
    tokenizer = source_model.processor_of(source).tokenizer
    said = tokenizer.decode(source_model.answer(source, QUESTION, 4).token_ids, True)
    assert f"### CPU bundle\n\n- it says {said!r}" in text
    assert all(path.is_file() for path in output.iterdir()), "the bundles are left behind"


@pytest.fixture
def on_rtx(bundle, request):
    """A model, its prompt, and what the CPU gives for that."""
    cpu = backend.load(bundle("qwen2_vl"), Target.CPU)
    prompt = cpu.prompt_builder(read_messages(QUESTION))
    built = bundle("qwen2_vl", "fp16")
    request.getfixturevalue("stand_in_gpu").accept_engines_of(built)
    return backend.load(built, Target.TENSORRT_RTX), prompt, checks.record(cpu, prompt, 6)


def failures(model, prompt, expected):
    made = checks.check_graphs(model, prompt, expected, (1, 3))
    return [check.subject for check in made if check.failed]


def test_rows_that_swap_slots_fail_only_the_batch(on_rtx, monkeypatch):
    assert failures(*on_rtx) == []
    decode = DecoderRunner.decode
    monkeypatch.setattr(DecoderRunner, "decode", lambda *given: decode(*given)[::-1])
    assert failures(*on_rtx)[0] == "logits, batch 3"


def test_wrong_logits_in_the_last_step_fail(on_rtx):
    model, prompt, expected = on_rtx
    expected.logits[-1] *= 1.1
    assert failures(model, prompt, expected) == ["logits, batch 1", "logits, batch 3"]


def test_an_answer_may_part_from_the_cpus_only_at_a_near_tie(on_rtx):
    logits = np.float32([[9, 0, 0], [0, 9, 8.999], [9, 0, 0]])
    verdicts = [
        checks.check_answer(on_rtx[0], token_ids, checks.Expected(None, logits)).verdict
        for token_ids in ([0, 1, 0], [0, 2, 1], [0, 0, 0], [0, 1, 2])
    ]
    assert verdicts == ["passed", "near tie", "FAILED", "FAILED"]


def test_timed_steps_have_the_whole_batch_and_their_own_kernels(on_rtx, monkeypatch):
    (model, prompt, _), sizes, decode = on_rtx, [], DecoderRunner.decode

    def counted(decoder, token_ids):
        sizes.append(len(token_ids))
        return decode(decoder, token_ids)

    monkeypatch.setattr(DecoderRunner, "decode", counted)
    # A clock that counts rows.
    monkeypatch.setattr(backend, "perf_counter", lambda: sum(sizes))
    assert [backend.step_seconds(model, prompt, batch, 2) for batch in (1, 3)] == [1, 3]
    stages = *model.tower.runner.stages, *model.decoder.runner.stages
    assert all(each.backend.compiles_eagerly for each in stages)


def test_the_table_gives_rates_gains_and_shares(job):
    def timed(name, first, step):
        decode = [{"batch": 16, "step_seconds": step, "step_bytes": 4e8}]
        return Outcome(name, dict.fromkeys(backend.FIRST_TOKEN, first) | {"decode": decode})

    machine = Outcome(report.MACHINE, {"bandwidth": 5e11})
    made = machine, timed(report.BASELINE, 0.06, 0.02), timed("cuda 1024", 0.02, 0.002)
    text = report.markdown(job, {each.name: each for each in made}, is_whole=False)
    assert "20.0 ms (3.00x) | not timed | 8,000.0 tok/s (10.00x), 40% |" in text
    assert "(unfinished)" in text


def test_a_step_that_hangs_is_stopped(job, tmp_path):
    outcome = Steps(job, tmp_path, 0.1).run("hang", [sys.executable, "-c", "while True: pass"])
    assert "stopped after 0.1 s" in outcome.failure


def test_success_needs_a_backend_that_ran_and_none_that_is_wrong():
    ran, absent = Outcome("a", {"checks": ["passed"]}), Outcome("b", {"not_executed": "why"})
    assert command.succeeded([ran, absent], all_must_run=False)
    assert not command.succeeded([ran, absent], all_must_run=True)
    assert not command.succeeded([absent], all_must_run=False)
    assert not command.succeeded([ran, Outcome("c", {"is_wrong": True})], all_must_run=False)


@pytest.mark.parametrize(
    ("driver", "capability", "torch", "fitting"),
    [
        (13000, 89, "2.13.0", ["tensorrt", "tensorrt-rtx", "cuda"]),
        (12040, 90, "2.10.0", ["tensorrt-cu12", "cuda-cu12"]),
    ],
)
def test_what_is_installed_fits_the_driver(
    job, monkeypatch, tmp_path, driver, capability, torch, fitting
):
    def fail(_, name, words):
        commands.append(words)
        return Outcome(name, failure="pip failed")

    commands = []
    library = driver_library.write(tmp_path, driver, capability)
    monkeypatch.setattr(extras, "DRIVER_LIBRARY", library)
    monkeypatch.setattr(environment, "_run", commands.append)
    monkeypatch.setattr(Steps, "run", fail)
    environment.main(tmp_path)
    assert f"torch=={torch}" in commands[-1]
    commands.clear()
    monkeypatch.setattr(extras, "installed_distributions", lambda _: [])
    gpu = Gpu("GPU", capability, "", driver)
    list(command.install(Steps(job, tmp_path, 1), command.TARGETS, gpu))
    assert [words[-1] for words in commands] == [
        f"{environment.ROOT}[{extra}]" for extra in (*fitting, "cpu")
    ]


@pytest.mark.parametrize(
    ("driver", "message"),
    [
        ({"version": 13000, "capability": 89, "status": 100}, "no NVIDIA GPU"),
        ({"version": 11080, "capability": 86}, "update it to R525"),
        ({"version": 12060, "capability": 87}, "docs/jetson.md"),
    ],
)
def test_without_a_usable_gpu_nothing_is_installed(tmp_path, driver, message):
    Path(driver_library.write(tmp_path, **driver)).rename(tmp_path / "libcuda.so.1")
    process = subprocess.run(
        ["make", "-f", environment.ROOT / "Makefile", "gpu", f"PYTHON={sys.executable} -S"],
        cwd=tmp_path,
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": str(environment.ROOT)},
        capture_output=True,
        text=True,
    )
    assert process.returncode
    assert message in process.stderr
    assert not (tmp_path / "build").exists()

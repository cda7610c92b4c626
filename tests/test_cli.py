"""The commands, run as a user runs them."""

import json
import os
import re

import pytest
import typer

from mmexport import MMExportError, Pipeline, cli
from mmexport.commands.options import spread_files
from mmexport.diagnostics import roofline
from mmexport.diagnostics.bench import bench, report_lines
from mmexport.runtime.enums import Target
from mmexport.runtime.options import LoadOptions
from tests.helpers import source_model
from tests.helpers.support import (
    CAT,
    ROCKET,
    ask,
    copy_of,
    edit_json,
    error_of,
    mmexport,
    mmexport_here,
    photo,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(bundle):
    return bundle("qwen2_vl").folder


@pytest.mark.parametrize("command", typer.main.get_command(cli.app).commands)
def test_help_has_an_example(command):
    assert f"Example: mmexport {command}" in mmexport(command, "--help").stdout


def test_build_applies_its_limits_and_prints_what_it_made(checkpoint, tmp_path):
    source, output = checkpoint("idefics3"), tmp_path / "new folder" / "bundle"
    limits = ["--max-context", 256, "--max-batch", 2, "--max-image-tokens", 9]
    process = mmexport_here("build", source, "-o", output, "--target", "cpu", *limits)
    assert "max-context 256, max-batch 2, max-image-tokens 9" in process.stdout
    assert "idefics3, fp32" in process.stdout
    assert "decoder probe, cpu: passed" in process.stdout
    assert "tracing the tower" in process.stderr
    verified = mmexport_here("verify", output, "--against", source)
    assert "tokens, cpu: passed" in verified.stdout
    assert Pipeline(output).generate(ask("", CAT), max_new_tokens=1).image_sizes == [(64, 64)]


def test_run_streams_the_text_that_json_reports(folder, checkpoint):
    arguments = ["run", folder, "--image", CAT, ROCKET, "--prompt", "Say.", "--system", "Be brief."]
    arguments += ["--max-new-tokens", 10, "--target", "cpu"]
    result = json.loads(mmexport(*arguments, "--json").stdout)
    system = {"role": "system", "content": [{"type": "text", "text": "Be brief."}]}
    messages = [system, *ask("Say.", photo(CAT), photo(ROCKET))]
    expected = source_model.answer(checkpoint("qwen2_vl"), messages, 10)
    assert result["token_ids"] == expected.token_ids
    assert (result["prompt_tokens"], result["finish_reason"]) == (
        len(expected.prompt_ids),
        "length",
    )
    assert result["first_token_seconds"] > 0 < result["decode_tokens_per_second"]
    streamed = mmexport(*arguments)
    assert streamed.stdout.splitlines() == f"{result['text']}\n".splitlines()
    assert "cut off" in streamed.stderr


def test_run_passes_on_every_sampling_option(folder):
    settings = {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 4}
    settings |= {"max_new_tokens": 40, "stop": "e"}
    options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    process = mmexport("run", folder, "--prompt", "Say.", "--target", "cpu", "--json", *options)
    expected = Pipeline(folder, target="cpu").generate(ask("Say."), **settings)
    assert json.loads(process.stdout)["token_ids"] == expected.token_ids


def test_run_builds_a_checkpoint_once_until_it_changes(checkpoint, tmp_path, monkeypatch):
    source = copy_of(checkpoint("idefics3"), tmp_path)
    monkeypatch.setenv("MMEXPORT_CACHE", str(tmp_path / "cache"))

    def run():
        arguments = ["--prompt", "Say.", "--max-new-tokens", 5, "--target", "cpu", "--json"]
        return mmexport_here("run", source, *arguments)

    first, second = run(), run()
    expected = source_model.answer(checkpoint("idefics3"), ask("Say."), 5).token_ids
    assert (
        json.loads(first.stdout)["token_ids"] == json.loads(second.stdout)["token_ids"] == expected
    )
    assert "tracing" in first.stderr
    assert "tracing" not in second.stderr
    edit_json(source / "config.json", lambda config: config.update(model_type="changed"))
    with pytest.raises(MMExportError, match="unknown architecture"):
        run()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", "~" * 800], r"prompt has 8\d\d tokens, this bundle holds 700"),
        (["--prompt", "x", "--image", __file__], r"cannot read image .*test_cli.py"),
        (["--prompt", "x", "--image", "missing.png"], r"missing.png: No such file"),
        (["--prompt", "~" * 40_000], r"holds 700 with the answer: shorten the prompt"),
        (["--prompt", "x", "--revision", "main"], "--revision is for a hub id"),
        (["--prompt", "x", "--top-p", 2], "top_p is 2.0"),
    ],
)
def test_bad_input_gives_one_message(folder, arguments, message):
    process = mmexport("run", folder, *arguments)
    assert re.search(message, error_of(process))
    assert process.stdout == ""


def test_a_schema_in_openais_wrapper_applies_and_piped_text_is_utf_8(folder, tmp_path):
    wrapped = {"name": "x", "schema": {"const": "猫"}}
    (path := tmp_path / "schema.json").write_text(json.dumps(wrapped))
    legacy = os.environ | {"PYTHONIOENCODING": "cp1252"}
    process = mmexport("run", folder, "--prompt", "x", "--json-schema", path, env=legacy)
    assert process.stdout == '"猫"\n'


def test_an_empty_key_does_not_start_an_open_server(folder):
    environment = os.environ | {"MMEXPORT_API_KEY": ""}
    assert "is empty" in error_of(
        mmexport("serve", folder, "--port", 0, env=environment, timeout=60)
    )


def test_a_path_that_is_nothing_is_named(tmp_path):
    assert "neither a folder nor a hub id" in error_of(
        mmexport("run", tmp_path / "x", "--prompt", "x")
    )
    assert "is not a bundle" in error_of(mmexport("inspect", tmp_path))


@pytest.mark.parametrize(
    ("typed", "parsed"),
    [
        ("run b --image x y z --json", "run b --image x --image y --image z --json"),
        ("run b --audio x=1 y --video z w", "run b --audio x=1 --audio y --video z --video w"),
        ("run b --image=x y", "run b --image=x --image y"),
        ("run --image x . --prompt p", "run --image x . --prompt p"),
        ("run b --prompt p --image x --image y", "run b --prompt p --image x --image y"),
    ],
)
def test_media_options_take_several_files(typed, parsed):
    assert spread_files(typed.split()) == parsed.split()


def test_inspect_shows_shapes_limits_engines_and_memory(folder):
    output = mmexport("inspect", folder).stdout
    assert "max-context 700, max-batch 3, max-image-tokens 40" in output
    assert "past_key.0 to past_key.2: float32 [batch, 2, context, 16]" in output
    assert "decoder.tensorrt-rtx.engine" in output
    cache_bytes = 3 * 2 * 3 * 2 * 704 * 16 * 4  # layers, K and V, slots, heads, rows, dim, fp32
    assert f"KV cache {cache_bytes / 1e6:.1f} MB" in output


def test_bench_measures_both_sides_on_the_same_work(folder):
    arguments = ["bench", folder, "--baseline", "transformers", "--target", "cpu", "--runs", 1]
    report = json.loads(mmexport_here(*arguments, "--max-new-tokens", 6, "--json").stdout)
    assert report["same_tokens"] is True
    assert report["new_tokens"] == 6
    ours, theirs = (
        report[name]["decode_tokens_per_second"] for name in ("mmexport", "transformers")
    )
    assert report["speedup"]["decode"] == pytest.approx(ours / theirs)
    for side in ("mmexport", "transformers"):
        *stages, first_token = list(report[side].values())[:4]
        assert min(stages) > 0
        assert sum(stages) == pytest.approx(first_token)
    # Three layers, the last norm and the head; and then the cache's rows.
    weights = 3 * (96 * 160 + 160 + 96 * 96 + 3 * 96 * 112 + 2 * 96) + 96 + 320 * 96
    cache = 3 * 2 * 32 * (report["prompt_tokens"] + 3)
    assert report["ceilings"]["bytes_per_token"] == 4 * (weights + cache)
    assert report["peak_bytes"]["host"] > 4 * weights
    assert "speed-up" in "".join(report_lines(report))


def test_bench_measures_a_gpus_memory_and_bandwidth(bundle, request, monkeypatch):
    built = bundle("qwen2_vl", "fp16")  # before the stand-ins take the libraries' places
    request.getfixturevalue("stand_in_gpu").accept_engines_of(built)
    monkeypatch.setattr(roofline, "_STREAMED_BYTES", 1 << 20)
    options = LoadOptions(target=Target.TENSORRT_RTX)
    report = bench(built, options, ask("Say.", CAT), 3, 1, None, print)
    assert report["peak_bytes"]["gpu"] > 3 * 2 * 3 * 2 * 704 * 16 * 2  # the cache alone
    assert "on the gpu" in "".join(report_lines(report))

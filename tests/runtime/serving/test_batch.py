"""`mmexport run --requests`."""

import json
import shutil

import pytest

from mmexport.runtime.backends.selection import SelectedBackends
from mmexport.runtime.enums import Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.sampling.params import resolve_params
from mmexport.runtime.serving.batch import OfflineBatch
from tests.helpers import source_model
from tests.helpers.support import CAT, ask, error_of, mmexport, photo


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def run(bundle, tmp_path):
    """Returns how many requests it answered."""
    built = bundle("qwen2_vl")
    model = Executor.load_on(built, SelectedBackends(Target.CPU, Target.CPU, (0,)))

    def get(lines, stop_after=None, tokens=4):
        (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
        answered, defaults = [], resolve_params(built.manifest.sampling, {"max_new_tokens": tokens})

        def count():
            answered.append(1)
            if len(answered) == stop_after:
                raise KeyboardInterrupt

        files = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        OfflineBatch(*files, built.manifest, defaults, None).run(model, count)
        return len(answered)

    return get


@pytest.mark.slow
def test_each_line_gets_its_answer_or_its_error_in_order(bundle, checkpoint, tmp_path):
    shutil.copy(CAT, tmp_path / "ché.png")
    question = ask("Describe.", "ché.png")
    lines = [
        json.dumps({"id": 7, "messages": question, "max_tokens": 9}, ensure_ascii=False),
        "",
        "{oops",
        json.dumps(ask("Say.", "gone.png")),
        json.dumps(
            {"custom_id": "a", "method": "POST", "body": {"model": "m", "messages": ask("Say.")}}
        ),
        json.dumps({"messages": question, "temprature": 1}),
    ]
    requests, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    requests.write_text("\r\n".join(lines), encoding="utf-8-sig")
    options = "--requests", requests, "-o", output, "--max-new-tokens", 3, "--target", "cpu"
    process = mmexport("run", bundle("qwen2_vl").folder, *options)
    assert process.returncode == 0, process.stderr
    assert "5/5" in process.stderr
    assert "these lines failed: 3, 4, 6" in process.stderr
    first, broken, missing, batch, misspelt = results = records(output)
    assert [each["line"] for each in results] == [1, 3, 4, 5, 6]
    source = checkpoint("qwen2_vl")
    assert (
        first["token_ids"] == source_model.answer(source, ask("Describe.", photo(CAT)), 9).token_ids
    )
    assert batch["token_ids"] == source_model.answer(source, ask("Say."), 3).token_ids
    assert (first["id"], batch["custom_id"]) == (7, "a")
    assert "not JSON" in broken["error"]
    assert "gone.png" in missing["error"]
    assert "'temprature'" in misspelt["error"]


def test_an_interrupted_run_resumes_and_a_mended_line_is_answered(run, tmp_path):
    lines, output = [ask(f"Say {number % 15}.") for number in range(20)], tmp_path / "out.jsonl"
    run(lines)
    whole = [each["token_ids"] for each in records(output)]
    output.unlink()
    broken = [*lines[:-1], "no request"]
    with pytest.raises(KeyboardInterrupt):
        run(broken, stop_after=6)
    with output.open("ab") as file:
        file.write(b'{"line": 9, "text": "\xe7\x8c')  # as a kill leaves it
    assert run(broken) == 14
    assert run(lines) == 1
    assert run(lines) == 0
    assert [each["token_ids"] for each in records(output)] == whole


def test_other_results_and_other_files_are_never_overwritten(run, tmp_path):
    output = tmp_path / "out.jsonl"
    run([ask("A"), ask("B")])
    before = output.read_bytes()
    for changes in ({"lines": [ask("A")]}, {"lines": [ask("A"), ask("B")], "tokens": 5}):
        with pytest.raises(
            MMExportError, match="answers to other requests, or with other settings"
        ):
            run(**changes)
    assert output.read_bytes() == before
    for content in ("my notes", json.dumps({"messages": ask("A")})):
        output.write_text(content)
        with pytest.raises(MMExportError, match="not a file of results"):
            run([ask("A")])
        assert output.read_text() == content


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--requests", "in.jsonl"], "go together"),
        (["--requests", "in.jsonl", "-o", "out.jsonl", "--prompt", "Hi"], "belong in its lines"),
        (["--requests", "in.jsonl", "-o", "out.jsonl"], "in.jsonl, which is not a file"),
    ],
)
def test_bad_options_give_one_message(bundle, tmp_path, options, message):
    assert message in error_of(mmexport("run", bundle("qwen2_vl").folder, *options, cwd=tmp_path))

"""The guides to documents and to transcripts, followed with tiny models in place of the real."""

import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer

from mmexport import Pipeline, cli
from mmexport.runtime.enums import Target
from tests import ROOT
from tests.helpers.doc_examples import start_of_answer
from tests.helpers.media_files import saved, write_audio
from tests.helpers.pdf_files import pdf_of, sheet
from tests.helpers.support import ask, edit_manifest, mmexport_here, speech

pytestmark = pytest.mark.slow

STAND_INS = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": "idefics3",
    "ibm-granite/granite-docling-258M": "idefics3",
    "Qwen/Qwen3-ASR-0.6B-hf": "qwen3_asr",
}


@pytest.fixture
def follow(bundle, tmp_path, monkeypatch, capsys):
    """Runs a guide's commands and its program. Returns what the last of each printed."""
    monkeypatch.chdir(tmp_path)

    def run(name):
        text, printed = (ROOT / "docs" / "guides" / name).read_text().replace("\\\n", ""), {}
        for line in re.findall(r"^mmexport (.*)", text, re.MULTILINE):
            command, *arguments = shlex.split(line)
            if command == "build":  # other tests build, and these bundles are kept between runs
                build = typer.main.get_command(cli.app).commands["build"]
                given = build.make_context(command, arguments).params
                built = bundle(STAND_INS[given["model"]], "fp32", (Target.CPU,))
                copy = Path(shutil.copytree(built.folder, given["output"]))
                edit_manifest(copy, lambda fields: fields["sampling"].update(max_new_tokens=120))
            else:
                printed[command] = mmexport_here(command, *arguments).stdout
        (program,) = re.findall(r"```python\n(from mmexport .*?)```", text, re.DOTALL)
        capsys.readouterr()
        exec(program, {})
        return printed | {"program": capsys.readouterr().out}

    return run


def test_reading_documents(follow, checkpoint, monkeypatch):
    # Random weights never end a string, so here the schema has to.
    schema_of = cli.batch._schema_of
    short = {"type": "string", "pattern": "^[0-9]{4}$"}

    def with_short_strings(*given):
        schema = schema_of(*given)
        return schema and schema | {"properties": dict.fromkeys(schema["properties"], short)}

    monkeypatch.setattr(cli.batch, "_schema_of", with_short_strings)
    Path("invoices").mkdir()
    Path("invoices/a.pdf").write_bytes(pdf_of(1, 2))
    Path("invoices/b.png").write_bytes(saved(sheet(3)))
    Path("report.pdf").write_bytes(pdf_of(4, 5))
    printed, source = follow("documents.md"), checkpoint("idefics3")

    header, *rows = csv.reader(Path("invoices.csv").read_text("utf-8-sig").splitlines())
    assert header == ["file", "page", "number", "date", "total", "error"]
    schema, pipeline = with_short_strings("number,date,total", None), Pipeline("smolvlm")
    for number, row in zip((1, 2, 3), rows, strict=True):
        question = ask("Give this invoice's number, date and total as JSON.", sheet(number))
        assert row[2:5] == [
            *json.loads(pipeline.generate(question, json_schema=schema).text).values()
        ]
    pages = Path("converted/report.txt").read_bytes().decode().split("\f")
    for number, page in zip((4, 5), pages, strict=True):
        start = start_of_answer(source, ask("Convert this page to docling.", sheet(number)))
        assert page.startswith(start.strip())
    title = start_of_answer(source, ask("What is the title?", sheet(4)))
    assert printed["run"].startswith(title)
    assert printed["program"].startswith(title)


def test_transcribing(follow):
    Path("talks").mkdir()
    write_audio("talks/intro.m4a", speech(2), 16000, "aac")
    printed = follow("transcribe.md")
    text = Pipeline("asr").transcribe("talks/intro.m4a").text
    assert text.strip()
    assert printed["run"] == f"{text}\n"
    assert re.fullmatch(rf"0\.0-2\.\d s: {re.escape(text)}\n", printed["program"])
    number, times, words = Path("talks/intro.srt").read_bytes().decode().splitlines()
    assert (number, times[:25], words) == ("1", "00:00:00,000 --> 00:00:02", " ".join(text.split()))

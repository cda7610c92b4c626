"""`mmexport batch`."""

import csv
import io
import json
import os
import subprocess
import sys
from functools import cache
from itertools import pairwise
from pathlib import Path

import av
import numpy as np
import pytest

from mmexport import Pipeline
from mmexport.runtime.enums import Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.serving.batch import only_writer_of
from mmexport.runtime.serving.folder.discovery import find_files
from mmexport.runtime.serving.folder.tables import csv_lines
from tests.helpers import source_model
from tests.helpers.media_files import saved, write_audio, write_video
from tests.helpers.pdf_files import edited, locked, pdf_of, sheet
from tests.helpers.servers import wait_until
from tests.helpers.support import ask, mmexport_here, pan, speech
from tests.stand_ins import slow_decoder

TOKENS = 12
QUESTION = "--prompt", "Read.", "--max-new-tokens", TOKENS


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def folder(bundle):
    return lambda name="idefics3": bundle(name, "fp32", (Target.CPU,)).folder


@pytest.fixture(scope="module")
def answer(checkpoint):
    """What transformers says about these sheets."""

    @cache
    def get(*numbers, prompt="Read."):
        source, messages = checkpoint("idefics3"), ask(prompt, *map(sheet, numbers))
        token_ids = source_model.answer(source, messages, TOKENS).token_ids
        return source_model.text_of(source, token_ids)

    assert len({get(n) for n in range(1, 7)}) == 6
    return get


@pytest.fixture
def batch(folder, monkeypatch):
    """Runs the command, and returns how many questions reached the model."""
    asked, original = [], Executor.answer
    monkeypatch.setattr(Executor, "answer", lambda *given: asked.append(1) or original(*given))

    def run(*arguments, model="idefics3"):
        asked.clear()
        run.printed = mmexport_here("batch", folder(model), *arguments).stderr
        return len(asked)

    return run


def put(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def rows(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def table(content):
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline="")))


def pages_in(path):
    return Path(path).read_bytes().decode().split("\f")


def as_pages(texts):
    return [text.strip().replace("\f", "\n") + "\n" for text in texts]


def test_each_page_of_a_mixed_folder_gets_its_answer_or_its_error_in_order(batch, answer):
    tiff = saved(sheet(4), "TIFF", save_all=True, append_images=[sheet(5)])
    odd = os.fsdecode(b"in/z\xff [1].Png")
    put({"in/scan10.PDF": pdf_of(1, 2), "in/Scan2.tif": tiff, odd: saved(sheet(3))})
    put({"in/sub/no suffix": pdf_of(6), "in/empty.jpg": b"", "in/locked": locked(pdf_of(1))})
    put(dict.fromkeys(("in/._scan10.PDF", "in/Thumbs.db", "in/notes.txt", "in/a.mp3"), b"x"))
    with pytest.raises(MMExportError, match=r"out\.jsonl: 6 answered, .*; 2 failed"):
        batch("in", *QUESTION, "-o", "out.jsonl")
    empty, refused, *answered = rows()
    assert empty["error"] == "in/empty.jpg is empty"
    assert "PDF in/locked: it is locked" in refused["error"]
    assert [(each["file"], each["page"], each["text"]) for each in answered] == [
        ("in/Scan2.tif", 1, answer(4)),
        ("in/Scan2.tif", 2, answer(5)),
        ("in/scan10.PDF", 1, answer(1)),
        ("in/scan10.PDF", 2, answer(2)),
        ("in/sub/no suffix", 1, answer(6)),
        (odd, 1, answer(3)),
    ]
    put({"in/empty.jpg": saved(sheet(2)), "in/locked": pdf_of(3)})
    assert batch("in", *QUESTION, "-o", "out.jsonl") == 2
    assert [each["text"] for each in rows()[:2]] == [answer(2), answer(3)]
    assert "skipped 2 files, not for this model: in/a.mp3, in/notes.txt\n" in batch.printed


def test_chosen_pages_are_asked_about_together(batch, answer):
    put({"a.pdf": pdf_of(1, 2, 3, 4)})
    batch("a.pdf", *QUESTION, "--pages", "2,4-", "--per-file", "-o", "out.jsonl")
    assert [(each["page"], each["text"]) for each in rows()] == [(None, answer(2, 4))]


def test_a_schemas_properties_are_columns(batch, folder):
    number, paid = {"type": "integer", "minimum": -99, "maximum": 99}, {"type": "boolean"}
    properties = {"page": number, "paid": paid, "note": {"const": "=1+1"}}
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    schema["type"] = "object"
    put({"a.pdf": pdf_of(1, 2), "schema.json": json.dumps(schema).encode()})
    command = "a.pdf", "--prompt", "Read.", "--json-schema", "schema.json", "-o", "out.CSV"
    with pytest.raises(MMExportError, match="2 failed"):
        batch(*command, "--max-new-tokens", 3)
    assert all(
        "raise --max-new-tokens" in row[-1] for row in table(Path("out.CSV").read_bytes())[1:]
    )
    assert batch(*command, "--max-new-tokens", 200) == 2
    assert batch(*command, "--max-new-tokens", 300) == 0
    header, *cells = table(Path("out.CSV").read_bytes())
    assert header == ["file", "page", "answer.page", "paid", "note", "error"]
    pipeline = Pipeline(folder())
    for page, row in zip((1, 2), cells, strict=True):
        data = json.loads(pipeline.generate(ask("Read.", sheet(page)), json_schema=schema).text)
        assert row == ["a.pdf", str(page), str(data["page"]), json.dumps(data["paid"]), "'=1+1", ""]
    assert not [*Path().glob("*replaced*")]


def test_a_cell_that_begins_like_a_formula_stays_text():
    formulas = ["=A1", "+49 30", "-2+3", "@SUM(A1)", " =A1", "\tx", "\rx", "\uff1dA1"]
    others = ["-12.50", 'a;=b,"c"\nd', "é猫"]
    given = [
        {"file": text, "page": 1, "finish_reason": "stop", "data": {"=x": text, "n": [1, "é"]}}
        for text in formulas + others
    ]
    content = b"".join(csv_lines(given, ["=x", "n"]))
    assert content.startswith(b'\xef\xbb\xbf"file","page","\'=x"')
    cells = [f"'{text}" for text in formulas] + others
    assert table(content)[1:] == [[text, "1", text, '[1, "é"]', ""] for text in cells]


def test_only_what_changed_is_asked_again_and_no_answer_is_lost(batch, answer):
    put({"in/a.pdf": pdf_of(1, 2), "in/b.png": saved(sheet(3))})
    command = "in", "-o", "in/out.jsonl", *QUESTION
    assert (batch(*command), batch(*command)) == (3, 0)
    assert "skipped" not in batch.printed
    Path("in/a.pdf").rename("in/c.pdf")
    assert batch(*command) == 0
    assert [each["file"] for each in rows("in/out.jsonl")] == ["in/b.png", "in/c.pdf", "in/c.pdf"]
    before = Path("in/out.jsonl").read_bytes()
    put({"in/b.png": saved(sheet(4))})
    assert batch(*command) == 1
    assert Path("in/out.replaced-1.jsonl").read_bytes() == before
    assert batch(*command, "--prompt", "Say.") == 3
    assert rows("in/out.jsonl")[0]["text"] == answer(4, prompt="Say.")
    assert batch(*command) == 0
    assert [each["text"] for each in rows("in/out.jsonl")] == [answer(4), answer(1), answer(2)]


def test_a_table_that_another_prompt_leaves_the_same_is_set_aside_only_once(batch):
    put({"in/misnamed.mp3": pdf_of(1)})
    for prompt, asked in (("Read.", 1), ("Say.", 1), ("Say.", 0)):
        assert batch("in", "--prompt", prompt, "--choice", "letter", "-o", "out.csv") == asked
    assert table(Path("out.csv").read_bytes())[1] == ["in/misnamed.mp3", "1", "letter", ""]
    assert [path.name for path in Path().glob("*replaced*")] == ["out.replaced-1.csv"]


def test_documents_come_out_one_file_each_and_only_whole(batch, answer):
    def damage(document):
        (picture,) = document.pages[1].Resources.XObject.values()
        picture.Width = picture.Height = 20_000

    long = "猫" * 80
    put({"in/a.pdf": pdf_of(3, 1, 2), "in/A.png": saved(sheet(4)), f"in/x/{long}.pdf": pdf_of(5)})
    put({"in/bad.pdf": edited(pdf_of(1, 2), damage)})
    with pytest.raises(MMExportError, match=r"6 answered, .*; 1 failed"):
        batch("in", *QUESTION, "-o", "out")
    written = {str(path): pages_in(path) for path in Path("out").rglob("*.txt")}
    assert written == {
        "out/a.pdf.txt": as_pages(map(answer, (3, 1, 2))),
        "out/A.png.txt": as_pages([answer(4)]),
        f"out/x/{long}.txt": as_pages([answer(5)]),
    }
    assert batch("in/a.pdf", *QUESTION, "-o", "out", "--format", "md") == 0
    assert Path("out/a.md").read_bytes().decode() == "\n".join(written["out/a.pdf.txt"])


def test_a_document_of_the_same_name_does_not_cost_the_earlier_ones_text(batch, answer):
    put({"jan/report.pdf": pdf_of(1, 2), "feb/report.pdf": pdf_of(3), "feb/x": b""})
    for month in ("jan", "feb"):
        batch(month, *QUESTION, "-o", "out")
    assert pages_in("out/report.txt") == as_pages([answer(3)])
    assert pages_in("out/report.replaced-1.txt") == as_pages(map(answer, (1, 2)))
    put({"feb/report.png": saved(sheet(4))})
    batch("feb", *QUESTION, "-o", "out")
    assert "out/report.txt is kept, but report.pdf now gives report.pdf.txt" in batch.printed


def test_json_that_is_cut_off_gives_no_file(batch):
    put({"a.pdf": pdf_of(1)})
    with pytest.raises(MMExportError, match="1 failed"):
        batch("a.pdf", "--prompt", "?", "--fields", "a,b", "--max-new-tokens", 3, "-o", "out")
    assert not Path("out/a.txt").exists()


@pytest.mark.parametrize(
    ("schema", "cells"),
    [
        ({"allOf": [{"properties": {"b": {}}}], "const": {"a": 1, "b": 2}}, {"a": "1", "b": "2"}),
        ({"const": 7}, {"a": "", "text": "7"}),
    ],
)
def test_a_table_shows_all_of_an_answer(batch, schema, cells):
    put({"a.pdf": pdf_of(1), "s.json": json.dumps(schema | {"properties": {"a": {}}}).encode()})
    batch("a.pdf", "--prompt", "?", "--json-schema", "s.json", "-o", "out.csv")
    header, row = table(Path("out.csv").read_bytes())
    assert dict(zip(header[2:-1], row[2:-1], strict=True)) == cells


@pytest.mark.parametrize("mistake", [("--json-schema", "s.json"), ("--template", "strng")])
def test_a_question_that_no_file_could_answer_leaves_the_output_alone(batch, mistake):
    put({"a.pdf": pdf_of(1), "s.json": b'{"type": "strng"}'})
    with pytest.raises(MMExportError, match="strng"):
        batch("a.pdf", *QUESTION, *mistake, "-o", "out.csv")
    assert not Path("out.csv").exists()


def test_a_page_may_fill_the_context_when_it_goes_into_a_file(batch, bundle, monkeypatch):
    limits, original = [], Executor.answer

    def note(model, turns, settings, *others):
        limits.append(settings.max_new_tokens)
        return original(model, turns, settings.model_copy(update={"max_new_tokens": 1}), *others)

    monkeypatch.setattr(Executor, "answer", note)
    put({"a.pdf": pdf_of(1)})
    for output in ("out", "out.csv"):
        batch("a.pdf", "--prompt", "Read.", "-o", output)
        assert "cut off by --max-new-tokens or the bundle's --max-context: a.pdf\n" in batch.printed
    manifest = bundle("idefics3", "fp32", (Target.CPU,)).manifest
    assert limits == [manifest.limits.max_context, manifest.sampling.max_new_tokens]


def test_files_that_are_not_as_the_command_wrote_them_are_left_alone(batch):
    put({"in/a.pdf": pdf_of(1), "in/b.pdf": pdf_of(2), "out/b.txt": b"mine", "out.csv": b"mine"})
    with pytest.raises(MMExportError, match=r"1 answered, .*; 1 failed"):
        batch("in", *QUESTION, "-o", "out")
    put({"out/a.txt": b"mine", "other.csv.journal": b"mine"})
    assert batch("in/a.pdf", *QUESTION, "-o", "out") == 0
    assert "out/a.txt was edited, so it is kept" in batch.printed
    batch("in", *QUESTION, "-o", "edited.csv")
    put({"edited.csv": b"mine"})
    for output in ("out.csv", "edited.csv", "other.csv"):
        with pytest.raises(MMExportError, match="left alone"):
            batch("in", *QUESTION, "-o", output)
    for name in ("out/a.txt", "out/b.txt", "out.csv", "edited.csv", "other.csv.journal"):
        assert Path(name).read_bytes() == b"mine"
    with only_writer_of(Path("new.csv.journal")), pytest.raises(MMExportError, match="another run"):
        batch("in", *QUESTION, "-o", "new.csv")


@pytest.mark.slow
@pytest.mark.parametrize(("output", "signal"), [("out", 9), ("out.jsonl", 15)])
def test_a_killed_run_resumes_and_loses_nothing(batch, folder, answer, output, signal):
    numbers = [1 + n % 6 for n in range(30)]
    put({"a.pdf": pdf_of(*numbers), "hold": b""})
    program = f"{slow_decoder.SOURCE.format(hold='hold')}\nfrom mmexport.cli import main; main()"
    arguments = ["batch", folder(), "a.pdf", *QUESTION, "-o", output]
    journal = Path("out/mmexport.journal" if output == "out" else "out.jsonl.journal")

    def answers():
        return journal.read_bytes().count(b'{"key"') if journal.exists() else 0

    with subprocess.Popen([sys.executable, "-c", program, *map(str, arguments)]) as process:
        wait_until(lambda: answers() or process.poll() is not None)
        process.send_signal(signal)
    assert 0 < (kept := answers()) < 30
    assert not Path("out/a.txt").exists()
    assert signal == 9 or len(rows()) == kept
    with journal.open("ab") as file:
        file.write(b'{"key": "half a li')
    assert batch(*arguments[2:]) == 30 - kept
    if output == "out":
        assert pages_in("out/a.txt") == as_pages(map(answer, numbers))
    else:
        assert [(each["page"], each["text"]) for each in rows()] == [
            (page, answer(number)) for page, number in enumerate(numbers, 1)
        ]
    assert batch(*arguments[2:]) == 0


def cues_in(path):
    """As FFmpeg reads them."""
    with av.open(path) as file:
        packets = [each for each in file.demux() if each.size]
        return [(float(p.pts * p.time_base), float(p.duration * p.time_base)) for p in packets]


def test_recordings_become_subtitles_that_are_cut_at_their_pauses(batch, folder):
    pause = np.zeros(8000, np.float32)
    samples = np.concatenate([speech(8), pause, speech(7), pause, speech(6)])
    Path("talks").mkdir()
    write_audio("talks/one.WAV", samples, 16000, "pcm_f32le")
    write_audio("talks/two.mp4", speech(2), 16000, "aac", film=list(pan(2, (96, 64))))
    put({"talks/cover.png": saved(sheet(1))})
    command = "talks", "--max-new-tokens", 6, "--format"
    assert batch(*command, "srt", "-o", "talks", model="qwen3_asr") == 2
    assert batch(*command, "vtt", "-o", "talks", model="qwen3_asr") == 0
    assert "skipped 1 file, not for this model: talks/cover.png\n" in batch.printed
    assert len(cues_in("talks/two.srt")) == 1
    cues = cues_in("talks/one.srt")
    assert cues == cues_in("talks/one.vtt")
    edges = [start for start, _ in cues] + [sum(cues[-1])]
    assert edges == pytest.approx([0, 8.25, 15.75, 22], abs=0.25)
    pipeline, lines = Pipeline(folder("qwen3_asr")), Path("talks/one.srt").read_bytes().decode()
    for start, end in pairwise(round(edge * 16000) for edge in edges):
        text = pipeline.transcribe(samples[start:end], max_new_tokens=6).text
        assert f"\n{' '.join(text.split())}\n" in lines


@pytest.mark.slow
def test_a_video_is_asked_about_as_a_whole(batch, folder):
    write_video("clip.MKV", pan(20, (96, 64)))
    batch(".", *QUESTION, "--max-frames", 4, "-o", "out.jsonl", model="qwen2_vl")
    messages = ask("Read.", {"video": "clip.MKV", "max_frames": 4})
    expected = Pipeline(folder("qwen2_vl")).generate(messages, max_new_tokens=TOKENS, temperature=0)
    assert [(each["page"], each["text"]) for each in rows()] == [(None, expected.text)]


def test_patterns_ignore_case_and_each_file_is_found_once():
    put(dict.fromkeys(("in/a/1.PDF", "in/b/c/2.pdf", "in/b/3.png", "in/[x].pdf", "in/.4.pdf"), b""))
    Path("in/b/loop").symlink_to("..")

    def found(*given):
        return [str(each.relative) for each in find_files(given)]

    assert found("in/*/*.pdf", "in/[x].pdf") == ["a/1.PDF", "[x].pdf"]
    assert found("in/b/3.png", "./in/") == ["b/3.png", "[x].pdf", "a/1.PDF", "b/c/2.pdf"]
    assert found("in/**/[12].pdf") == ["a/1.PDF", "b/c/2.pdf"]
    put({"scans [2026]/~a.pdf": b"", "~b.pdf": b""})
    assert found("scans [2026]/*.pdf", "~b.pdf") == ["scans [2026]/~a.pdf", "~b.pdf"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gone -o out.csv", "there is no file or folder 'gone'"),
        ("*.jpg -o out.csv", r"no file matches '\*\.jpg'"),
        ("empty -o out.csv", "there are no files in empty"),
        ("notes -o out.csv --prompt ?", "none of the 1 files is for this model"),
        ("notes/a.mp3 -o out.csv --prompt ?", "1 failed"),
        ("a.pdf -o out.xlsx", r"name a \.csv or \.jsonl file"),
        ("a.pdf -o a.pdf", r"name a \.csv or \.jsonl file"),
        ("a.pdf -o out --format doc", "use one of csv, jsonl, txt"),
        ("a.pdf -o out --format srt --prompt ?", "leave out --prompt"),
        ("a.pdf -o out.csv", "give --prompt"),
        ("a.pdf -o out.csv --pages 2-1", "--pages is '2-1'"),
        ("a.pdf -o out.csv --fields a,,b", "name each once"),
        ("a.pdf -o out.csv --fields a --json-schema a.pdf", "keep one"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(batch, monkeypatch, arguments, message):
    put({"a.pdf": pdf_of(1), "notes/a.mp3": b"x"})
    Path("empty").mkdir()
    monkeypatch.delattr(Executor, "load")
    with pytest.raises(MMExportError, match=message):
        batch(*arguments.split())

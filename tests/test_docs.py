"""The commands and programs in the docs, run on tiny models."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import typer

from mmexport import cli
from mmexport.commands.options import spread_files
from mmexport.diagnostics.doctor import diagnosis
from mmexport.runtime.bundle.folder import Bundle
from tests import ROOT
from tests.helpers import checkpoints, doc_examples, source_model
from tests.helpers.adapters import adapters_of
from tests.helpers.families import short_answers
from tests.helpers.media_files import write_audio, write_video
from tests.helpers.servers import http_server, triton_server
from tests.helpers.support import CAT, ROCKET, ask, pan, photo, speech

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# A guide is followed whole, and these pages' commands have tests of their own.
TESTED_APART = {"batch", "chat", "inputs", "performance"}
REFERENCE = [
    each for each in PAGES if each.parent.name != "guides" and each.stem not in TESTED_APART
]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
BUNDLES = {"smolvlm": "idefics3", "asr": "glm_asr", "ming": "ming_image"}
BUNDLES |= dict.fromkeys(("qwen", "qwen-new"), "qwen2_vl")
# `serve` does not return, and has tests of its own.
ONLY_PARSED = re.compile(r"--target (tensorrt|cuda)( |$)|--devices|^mmexport serve")


def blocks_of(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def blocks(language, wanted):
    for page in REFERENCE:
        for number, block in enumerate(blocks_of(page, language)):
            if re.search(wanted, block, re.MULTILINE):
                yield pytest.param(block, id=f"{page.stem}-{number}")


@pytest.fixture
def desk(bundle, checkpoint, samples, tmp_path, monkeypatch):
    """Puts whatever a block names in the current folder, where a hub id is a path too."""
    monkeypatch.chdir(tmp_path)
    folders = {
        SMOLVLM: lambda: checkpoint("idefics3"),
        "Qwen/Qwen2-VL-2B-Instruct": lambda: checkpoint("qwen2_vl"),
        "examples/": lambda: ROOT / "examples",
        "photos/": lambda: samples("qwen2_vl").parent,
        "tower": lambda: bundle("qwen2_vl").folder,
        **{name: lambda kind=kind: bundle(kind).folder for name, kind in BUNDLES.items()},
    }

    def lay_out(block):
        for name in folders.keys() & set(re.findall(r"examples/|[\w./-]+", block)):
            shutil.copytree(folders[name](), name)
        if "7B" in block:
            checkpoints.qwen2_vl(Path("Qwen/Qwen2-VL-7B-Instruct"), {"num_hidden_layers": 4})
        for name in re.findall(r"\w+\.(?:png|jpg)", block):
            shutil.copy(CAT if name.endswith("png") else ROCKET, name)
        write_video("clip.mp4", pan(20, (96, 64)), codec="mpeg4", pixel_format="yuv420p")
        write_audio("talk.m4a", speech(2), 16000, "aac")
        (line,) = re.findall(r"```json\n(.*)", (ROOT / "docs" / "serving.md").read_text())
        Path("in.jsonl").write_text(line)
        shutil.copy(CAT, "cat.png")

    return lay_out


def run_commands(block, capsys):
    group, needs_gpu = typer.main.get_command(cli.app), False
    for line in re.findall(r"^mmexport .*", block.replace("\\\n", ""), re.MULTILINE):
        name, *arguments = spread_files(shlex.split(line, comments=True)[1:])
        # A command that makes nothing new needs what the one before it needed.
        needs_gpu = bool(ONLY_PARSED.search(line)) or (needs_gpu and " -o " not in line)
        context = group.commands[name].make_context(name, arguments)
        assert not context.args
        if not needs_gpu:
            capsys.readouterr()
            context.command.invoke(context)
            doc_examples.COMMANDS[name](context.params, capsys.readouterr().out)


@pytest.mark.parametrize("block", [*blocks("sh", "^mmexport ")])
def test_commands_give_their_results_or_if_they_need_a_gpu_parse(desk, block, capsys):
    desk(block)
    run_commands(block, capsys)


@pytest.fixture
def follow(desk, tmp_path, capsys):
    """Takes a guide's steps in order, and returns the JSON that its requests got."""

    def steps(guide, *given, start_server=None):
        desk(" ".join([SMOLVLM, "photo.png", *given]))
        replies = []
        with ExitStack() as servers:
            for block in blocks_of(ROOT / "docs" / "guides" / f"{guide}.md", "sh"):
                if block.startswith("mmexport serve"):
                    bundle, *options = shlex.split(block)[2:]
                    server = servers.enter_context(http_server(bundle, tmp_path / "log", *options))
                elif block.startswith("curl "):
                    server = servers.enter_context(start_server()) if start_server else server
                    request = block.replace("localhost:8000", f"--noproxy '*' {server.url}")
                    replies.append(json.loads(subprocess.check_output(["sh", "-c", request])))
                else:
                    assert block.startswith("mmexport ")
                    run_commands(block, capsys)
        return replies

    return steps


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_the_fine_tune_guide_gives_pefts_answers(follow, once, checkpoint):
    base, question = checkpoint("idefics3"), ask("What is this?", photo(CAT))
    adapters = adapters_of(once, base, "idefics3")
    shutil.copytree(adapters["uneven"], "signs")
    shutil.copytree(adapters["whole"], "receipts")
    (reply,) = follow("fine-tune")
    starts = [
        doc_examples.start_of_answer(base, question, adapters.get(name))
        for name in ("whole", "uneven", "none")
    ]
    text = reply["choices"][0]["message"]["content"]
    assert [*map(text.startswith, starts)] == [True, False, False]


def test_the_triton_guide_gives_the_source_models_answer(follow, checkpoint, tmp_path):
    (reply,) = follow("triton", start_server=lambda: triton_server(tmp_path / "models", tmp_path))
    start = doc_examples.start_of_answer(checkpoint("idefics3"), ask("What is this?", photo(CAT)))
    assert reply["text_output"].startswith(start)


def test_the_precision_guide_gives_a_smaller_bundle(follow, checkpoint):
    with short_answers():
        follow("precision", "photos/")
    components = Bundle.open(Path("small")).manifest.components
    in_fp32 = 4 * source_model.model_of(checkpoint("idefics3")).num_parameters()
    assert sum(each.dimensions.weights_bytes for each in components) < in_fp32 / 2


@pytest.mark.parametrize("block", [*blocks("python", "^from mmexport import")])
def test_programs_print_the_source_models_results(desk, block, checkpoint, capsys, request):
    desk(block)
    capsys.readouterr()
    exec(block, {})
    doc_examples.PROGRAMS[request.node.callspec.id](checkpoint, capsys.readouterr().out)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_links_between_pages_lead_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.is_file() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.relative_to(ROOT)} links to {file}#{anchor}")
    assert not broken, "\n".join(broken)


def test_the_readme_lists_every_page():
    paths = [page.relative_to(ROOT).as_posix() for page in PAGES[1:]]
    assert [path for path in paths if f"({path})" not in PAGES[0].read_text()] == []


def test_the_wheel_is_typed_and_licensed_and_holds_only_the_package(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT
    )
    (wheel,) = map(zipfile.ZipFile, tmp_path.iterdir())
    info = f"mmexport-{cli.__version__}.dist-info"
    assert {name.partition("/")[0] for name in wheel.namelist()} == {"mmexport", info}
    assert {"mmexport/py.typed", f"{info}/licenses/LICENSE"} < set(wheel.namelist())
    kernels = ROOT.glob("mmexport/runtime/backends/cpu_kernels/*.[ch]")
    assert set() < {path.relative_to(ROOT).as_posix() for path in kernels} < set(wheel.namelist())
    assert b"License-Expression: Apache-2.0" in wheel.read(f"{info}/METADATA")


def test_doctor_lists_gpus_and_says_what_is_missing(stand_in_gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    text = "\n".join(diagnosis())
    assert "2: Stand-in GPU, SM89" in text
    assert "extras that fit GPU 0: tensorrt, tensorrt-rtx, cuda\n" in text
    assert "cpu: runs" in text
    assert re.search(r"tensorrt-rtx [\d.]+: runs; builds engines", text)
    assert re.search(r"tensorrt: cannot run: .* -m pip install 'mmexport\[tensorrt\]'", text)
    assert re.search(r"serve: run .* -m pip install 'mmexport\[serve\]'", text)

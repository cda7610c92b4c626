"""What each command and program in the docs must give, on the tiny models that stand in."""

import json
import re
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file

from mmexport import Pipeline
from mmexport.runtime.bundle.folder import Bundle, is_bundle
from tests import ROOT
from tests.helpers import source_model
from tests.helpers.adapters import pefts_answer
from tests.helpers.support import CAT, ROCKET, ask, photo, say


def start_of_answer(checkpoint, messages, adapter=None):
    """By transformers and peft. The tokens after these may complete a character."""
    if adapter:
        token_ids, _ = pefts_answer(checkpoint, adapter, messages, 12)
    else:
        token_ids = source_model.answer(checkpoint, messages, 12).token_ids
    start = source_model.text_of(checkpoint, token_ids).rstrip("\N{REPLACEMENT CHARACTER}")
    assert start
    return start


def _messages(given):
    """`clip.safetensors` is what the docs encode `clip.mp4` to."""
    frames = {name: given[name] for name in ("fps", "max_frames")}
    videos = [{"video": str(path).replace("safetensors", "mp4")} for path in given["videos"] or ()]
    images = map(photo, given["images"] or ())
    return ask(given["prompt"], *images, *(each | frames for each in videos))


def _build(given, printed):
    manifest = Bundle.open(given["output"] or given["model"]).manifest
    decoder = manifest.decoders[0] if manifest.decoders else None
    assert (decoder is None) == (given["only"] == "tower")
    assert set(manifest.targets) >= set(given["target"] or ())
    assert given["dtype"] in (None, manifest.precision)
    for limit in ("max_context", "max_batch", "max_adapters"):
        assert given[limit] in (None, getattr(manifest.limits, limit))
    if most := given["max_image_tokens"]:
        assert manifest.limits.max_image_tokens <= most
    if given["quantize"]:
        assert decoder.scheme == given["quantize"]
        assert manifest.quality.kl <= given["max_kl"]
    for stages in decoder.targets.values() if decoder else ():
        assert given["stages"] in (None, len(stages))
        assert given["lowering"] in (None, stages[0].lowering)
        assert not (given["no_engines"] and stages[0].engine)
    for component in manifest.components:
        assert re.search(rf"^{component.name} probe, .*: passed", printed, re.MULTILINE)


def _run(given, printed):
    source, loras = given["bundle"], ()
    if is_bundle(Path(source)):
        built_from = Bundle.open(source).manifest.source
        source, loras = built_from.model, built_from.loras
    if given["requests"]:
        (record,) = map(json.loads, Path(given["output"]).read_bytes().splitlines())
        assert record["text"].startswith(start_of_answer(source, ask("What is this?", photo(CAT))))
    elif given["audio"]:
        pipeline, (path,) = Pipeline(given["bundle"]), given["audio"]
        expected = pipeline.transcribe(path, translate_to=given["translate_to"])
        assert json.loads(printed)["token_ids"] == expected.token_ids
    elif given["videos"]:  # transformers needs torchvision for these
        assert printed == Pipeline(given["bundle"]).generate(_messages(given)).text + "\n"
    elif pattern := given["regex"] or "|".join(given["choice"] or ()):
        assert re.fullmatch(f"({pattern})\n", printed)
    elif beams := given["num_beams"]:
        best = source_model.answer(
            source, _messages(given), given["max_new_tokens"], num_beams=beams
        )
        assert printed == source_model.text_of(source, best.token_ids) + "\n"
    else:
        assert printed.startswith(start_of_answer(source, _messages(given), *loras))


def _encode(given, printed):
    saved = load_file(given["output"])
    for name, array in Pipeline(given["bundle"]).encode(_messages(given)).items():
        np.testing.assert_array_equal(saved[name], array)
        assert f"{name}: {array.dtype} {list(array.shape)}" in printed


def _verify(given, printed):
    subjects = re.findall(r"^(.*), cpu: passed", printed, re.MULTILINE)
    assert {"tower probe", "decoder probe"} <= set(subjects)
    assert ("logits" in printed) == bool(given["against"])
    assert "FAILED" not in printed


def _inspect(given, printed):
    """The precision guide explains these two figures."""
    assert re.search(r"top-1 agreement [01]\.\d+, KL \d", printed)


def _bench(given, printed):
    assert re.findall(r"^(\w+) .* tok/s", printed, re.MULTILINE) == ["mmexport", given["baseline"]]
    if not Bundle.open(given["bundle"]).manifest.is_quantized:
        assert "the two answers' tokens are equal" in printed


def _triton(given, printed):
    model = Path(given["output"], given["name"] or given["bundle"])
    newest = max(int(path.name) for path in model.glob("[0-9]*"))
    pinned = re.findall(r"versions: \[(\d+)", (model / "config.pbtxt").read_text())
    (version,) = map(int, pinned or [newest])  # by default, Triton serves the newest
    assert version == (given["version"] or newest)
    assert (model / str(version) / "model.py").is_file()
    assert ("docker run" in printed) == bool(given["bundle"])


COMMANDS = {
    "build": _build,
    "run": _run,
    "encode": _encode,
    "verify": _verify,
    "inspect": _inspect,
    "bench": _bench,
    "triton": _triton,
}


def _readme_program(checkpoint, printed):
    question = ask("What is the total?", photo(ROOT / "examples" / "invoice.png"))
    assert printed.startswith(start_of_answer(checkpoint("idefics3"), question))


def _python_program(checkpoint, printed):
    turns = [*ask("What is this?", photo(CAT)), say("A cat."), *ask("What colour are its eyes?")]
    start = start_of_answer(checkpoint("idefics3"), turns)
    assert printed.startswith(start)
    assert f"\n{start}" in printed  # streamed


def _continuing_program(checkpoint, printed):
    turns = [*ask("Which is brighter?", photo(CAT), photo(ROCKET)), say("Picture")]
    source = checkpoint("qwen2_vl")
    token_ids = source_model.answer(source, turns, 8).token_ids
    assert printed == source_model.text_of(source, token_ids) + "\n"


def _tower_program(checkpoint, printed):
    inputs = source_model.inputs_for(checkpoint("qwen2_vl"), ask("", photo(CAT), photo(ROCKET)))
    for line, grid in zip(printed.splitlines(), inputs["image_grid_thw"], strict=True):
        assert line.startswith(f"({torch.prod(grid) // 4}, 96) ")


def _tools_program(checkpoint, printed):
    """Random weights may pick either animal, but the call must fit its schema."""
    assert re.match(r'room_of \{"animal": "(cat|dog)"\}\n.', printed, re.DOTALL)


PROGRAMS = {
    "tools-0": _tools_program,
    "README-0": _readme_program,
    "python-0": _python_program,
    "python-1": _continuing_program,
    "tower-0": _tower_program,
}

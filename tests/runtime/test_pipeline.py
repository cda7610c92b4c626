"""The public API."""

import itertools
import json
import subprocess
import sys
import threading
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mmexport import MMExportError, Pipeline
from mmexport.runtime.executor.request import Request
from mmexport.runtime.serving.triton import protocol
from tests.helpers import source_model
from tests.helpers.support import CAT, ROCKET, ask, copy_of, edit_manifest, overwrite_weight, photo

QUESTION = ask("Describe the picture.", photo(CAT))
UNLIKE_REQUESTS = [
    (QUESTION, {"max_new_tokens": 12}),
    (ask("Describe the picture.", photo(ROCKET, photo(CAT).size)), {"max_new_tokens": 5}),
    (ask("What differs?"), {"max_new_tokens": 20, "repetition_penalty": 1.5}),
    (ask("Say."), {"max_new_tokens": 9, "temperature": 1, "top_k": 0, "seed": 3}),
    (QUESTION, {"max_new_tokens": 7}),
]


@pytest.fixture(scope="module")
def pipeline(bundle):
    return Pipeline(bundle("qwen2_vl").folder, target="cpu")


@pytest.mark.parametrize("penalty", [1.0, 1.4])
@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl"])
def test_generate_and_stream_give_transformers_answer(bundle, checkpoint, family, penalty):
    pipeline = Pipeline(str(bundle(family).folder), target="cpu")
    expected = source_model.answer(checkpoint(family), QUESTION, 24, repetition_penalty=penalty)
    settings = {"max_new_tokens": 24, "temperature": 0, "repetition_penalty": penalty}
    result = pipeline.generate(QUESTION, **settings)
    tokenizer = source_model.processor_of(checkpoint(family)).tokenizer
    assert result.token_ids == expected.token_ids
    assert result.prompt_tokens == len(expected.prompt_ids)
    assert result.text == tokenizer.decode(expected.token_ids, skip_special_tokens=True)
    assert "".join(pipeline.stream(QUESTION, **settings)) == result.text


PET = {
    "type": "object",
    "properties": {"kind": {"enum": ["cat, wild: {big}"]}, "legs": {"const": [4]}},
    "required": ["kind", "legs"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    ("before", "start"),
    [
        ("", "{"),
        ("", '{"kind":'),
        ("", '{"kind": "cat, wild: {b'),
        ("```json\n", '{\n  "kind" :"cat, wild: {big}",\n  '),
        ("", '{"kind": "cat, wild: {big}", "legs": [4]}'),
        ("Here it is: ", ""),
    ],
)
def test_a_schema_goes_on_from_the_json_of_a_begun_answer(pipeline, before, start):
    begun = [*ask("Say."), {"role": "assistant", "content": before + start}]
    rest = pipeline.generate(begun, json_schema=PET).text
    assert json.loads(start + rest) == {"kind": "cat, wild: {big}", "legs": [4]}


def test_a_begun_answer_that_breaks_the_schema_is_refused(pipeline):
    begun = [*ask("Say."), {"role": "assistant", "content": '{"name": '}]
    with pytest.raises(MMExportError, match="does not fit the JSON schema"):
        pipeline.generate(begun, json_schema=PET)
    anew = pipeline.generate(begun, json_schema=PET, continue_final_message=False)
    assert json.loads(anew.text)["legs"] == [4]


def test_result_gives_each_images_resized_size(pipeline):
    result = pipeline.generate(ask("", CAT, photo(CAT, (60, 110))), max_new_tokens=1)
    assert result.image_sizes == [(196, 140), (56, 112)]
    assert result.decode_tokens_per_second == 0


def test_string_content_equals_one_text_part(pipeline):
    plain = pipeline.generate([{"role": "user", "content": "Say."}], max_new_tokens=6)
    assert plain.token_ids == pipeline.generate(ask("Say."), max_new_tokens=6).token_ids


def test_an_end_token_finishes_the_answer(pipeline, bundle, tmp_path):
    whole = pipeline.generate(QUESTION, max_new_tokens=8)
    assert whole.finish_reason == "length"
    folder = copy_of(bundle("qwen2_vl").folder, tmp_path)
    end = whole.token_ids[3]
    edit_manifest(folder, lambda m: m["sampling"].update(end_token_ids=[9999, end]))
    result = Pipeline(folder, target="cpu").generate(QUESTION)
    assert result.finish_reason == "stop"
    assert result.token_ids == whole.token_ids[: whole.token_ids.index(end) + 1]


def test_a_stop_string_finishes_the_answer(pipeline):
    whole = pipeline.generate(QUESTION, max_new_tokens=40).text
    stop = next(character for character in whole[3:] if character.isascii())
    result = pipeline.generate(QUESTION, max_new_tokens=40, stop=stop)
    assert (result.text, result.finish_reason) == (whole.split(stop)[0], "stop")


def test_a_seed_repeats_and_another_differs(pipeline):
    first, again, other = (
        pipeline.generate(QUESTION, max_new_tokens=10, temperature=1, seed=seed).token_ids
        for seed in (1, 1, 2)
    )
    assert first == again != other


def test_the_context_bounds_prompt_and_answer(pipeline):
    overhead = pipeline.generate(ask(""), max_new_tokens=1).prompt_tokens
    result = pipeline.generate(ask("~" * (697 - overhead)), max_new_tokens=50)
    assert (len(result.token_ids), result.finish_reason) == (3, "length")
    with pytest.raises(MMExportError, match=r"has 700 tokens.*holds 700.*--max-context 1024"):
        pipeline.stream(ask("~" * (700 - overhead)))


def test_interleaved_streams_equal_their_solo_runs(pipeline):
    alone = [pipeline.generate(messages, **settings).text for messages, settings in UNLIKE_REQUESTS]
    for order in (1, -1):
        streams = [pipeline.stream(m, **settings) for m, settings in UNLIKE_REQUESTS[::order]]
        pieces = zip(*itertools.zip_longest(*streams, fillvalue=""), strict=True)
        assert ["".join(row) for row in pieces] == alone[::order]


def test_threads_can_share_a_pipeline(pipeline):
    def answer(request):
        return pipeline.generate(request[0], **request[1]).token_ids

    with ThreadPoolExecutor(5) as threads:
        together = list(threads.map(answer, UNLIKE_REQUESTS * 4))
    assert together == list(map(answer, UNLIKE_REQUESTS)) * 4


def test_another_thread_can_close_a_stream_that_is_being_read(pipeline, monkeypatch):
    expected = pipeline.generate(ask("Say."), max_new_tokens=4).token_ids
    entered, closed, advance = threading.Event(), threading.Event(), Request.advance

    def held_up(*arguments):
        entered.set()
        closed.wait(30)
        advance(*arguments)

    monkeypatch.setattr(Request, "advance", held_up)
    stream = pipeline.stream(ask("Say."), max_new_tokens=500, ignore_eos=True)
    with ThreadPoolExecutor(1) as thread:
        read = thread.submit(list, stream)
        assert entered.wait(30)
        try:
            stream.close()
        finally:
            closed.set()
        assert len(read.result(30)) <= 1
    assert (list(stream), len(pipeline._executor.admission)) == ([], 0)
    assert pipeline.generate(ask("Say."), max_new_tokens=4).token_ids == expected


def test_a_stream_holds_a_place_only_while_it_is_being_read(pipeline):
    stream, places = pipeline.stream(ask("Say."), ignore_eos=True), pipeline._executor.admission
    assert len(places) == 0
    next(stream)
    assert len(places) == 1
    del stream
    assert len(places) == 0


def test_tritons_media_inputs_join_the_question_before_a_begun_answer():
    messages = [*ask("Say."), {"role": "assistant", "content": "A"}]
    inputs = {"messages": [json.dumps(messages).encode()], "image": [b64encode(CAT.read_bytes())]}
    assert [len(turn.media) for turn in protocol._conversation(inputs)] == [1, 0]


def test_non_finite_tower_rows_raise(bundle, tmp_path, unprobed):
    folder = copy_of(bundle("qwen2_vl").folder, tmp_path)
    overwrite_weight(folder, "tower", "blocks.1.mlp.fc2.bias", lambda values: values + np.inf)
    with pytest.raises(MMExportError, match="the tower produced NaN"):
        Pipeline(folder, target="cpu").generate(QUESTION)


@pytest.mark.parametrize("target", ["cpu", "tensorrt-rtx"])
def test_non_finite_logits_raise_and_the_slot_recovers(bundle, pipeline, request, tmp_path, target):
    expected = pipeline.generate(ask("Say."), max_new_tokens=4).token_ids
    built = bundle("qwen2_vl")
    folder = copy_of(built.folder, tmp_path)
    tilde = json.loads(built.file("tokenizer.json").read_bytes())["model"]["vocab"]["~"]

    def poison(table):
        table[tilde] = np.nan
        return table

    overwrite_weight(folder, "decoder", "embed_tokens", poison)
    if target != "cpu":
        request.getfixturevalue("stand_in_gpu").accept_engines_of(built.open(folder))
    poisoned = Pipeline(folder, target=target)
    with pytest.raises(MMExportError, match="the decoder produced NaN"):
        poisoned.generate(ask("~" * 60))
    # Beside a longer sequence, the first slot's stale rows are read and masked.
    short, long = (poisoned.stream(ask(text), max_new_tokens=4) for text in ("Say.", "a" * 90))
    texts = [
        "".join(row) for row in zip(*itertools.zip_longest(short, long, fillvalue=""), strict=True)
    ]
    assert texts[0] == pipeline.generate(ask("Say."), max_new_tokens=4).text
    assert poisoned.generate(ask("Say."), max_new_tokens=4).token_ids == expected


def test_a_target_that_was_asked_for_never_falls_back(bundle):
    with pytest.raises(MMExportError, match="built for tensorrt-rtx, cuda, cpu, not tensorrt"):
        Pipeline(bundle("qwen2_vl").folder, target="tensorrt")


@pytest.mark.slow
def test_running_imports_no_build_library(bundle):
    program = (
        "import sys; from mmexport import Pipeline\n"
        "Pipeline(sys.argv[1]).generate([{'role': 'user', 'content': 'Hi'}], max_new_tokens=2)\n"
        "print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, bundle("qwen2_vl").folder])
    modules = set(output.decode().split())
    assert "mmexport.runtime.runners.decoder" in modules
    assert not modules & {"torch", "transformers", "onnx", "onnx_ir", "polygraphy"}


ONE_CORE_THEN_A_FORK = """
import os, signal, sys
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from mmexport import MMExportError, Pipeline
pipeline, question = Pipeline(sys.argv[1], target="cpu"), [{"role": "user", "content": "Say."}]
pipeline.generate(question, max_new_tokens=2)
threads = map(int, os.listdir("/proc/self/task"))
print(len(set().union(*map(os.sched_getaffinity, threads))), "core", flush=True)
if os.fork() == 0:
    signal.alarm(30)
    try:
        pipeline.generate(question)
    except MMExportError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.slow
def test_a_pipeline_keeps_to_its_cores_and_its_process(bundle):
    command = [sys.executable, "-c", ONE_CORE_THEN_A_FORK, bundle("qwen2_vl").folder]
    cores, refusal = subprocess.check_output(command, text=True).splitlines()
    assert cores == "1 core"
    assert "load it in each process" in refusal


def test_weights_that_link_to_another_folder_are_named(bundle, tmp_path):
    folder = copy_of(bundle("qwen2_vl").folder, tmp_path)
    (folder / "tower.weights").symlink_to((folder / "tower.weights").rename(tmp_path / "moved"))
    with pytest.raises(MMExportError, match=r"tower.weights links to another folder"):
        Pipeline(folder, target="cpu")

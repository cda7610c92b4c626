"""The models whose trained weights are small enough to download."""

import json

import av
import numpy as np
import pytest

from mmexport import Pipeline
from tests.helpers import source_model
from tests.helpers.checkpoints import SMOLVLM
from tests.helpers.support import PHOTOS, ask, mmexport, mmexport_here, photo

pytestmark = pytest.mark.slow

SMOLVLM2, DOCLING = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "ibm-granite/granite-docling-258M"


@pytest.fixture(scope="module")
def pipeline(smolvlm):
    return Pipeline(smolvlm)


def test_greedy_tokens_equal_transformers_with_tiling(pipeline):
    image, resized = photo(PHOTOS / "page.png").crop((0, 0, 384, 96)), (2048, 512)
    messages = ask("Describe this image in detail.", image)
    expected = source_model.answer(SMOLVLM, messages, 40)
    result = pipeline.generate(messages, max_new_tokens=40, temperature=0)
    assert result.image_sizes == [resized]
    assert result.prompt_tokens == len(expected.prompt_ids)
    assert result.token_ids == expected.token_ids


def test_command_line_answers_text_as_transformers_does(smolvlm):
    question = "What is 12 + 30?\n\n1. Answer briefly."
    expected = source_model.answer(SMOLVLM, ask(question), 48)
    run = mmexport("run", smolvlm, "--prompt", question, "--max-new-tokens", 48, "--json")
    result = json.loads(run.stdout)
    assert result["token_ids"] == expected.token_ids
    tokenizer = source_model.processor_of(SMOLVLM).tokenizer
    assert result["text"] == tokenizer.decode(expected.token_ids, skip_special_tokens=True)


def test_source_is_pinned_to_a_commit(smolvlm):
    source = json.loads((smolvlm / "manifest.json").read_bytes())["source"]
    assert source["model"] == SMOLVLM
    assert len(source["revision"]) == 40


def pipeline_of(once, model):
    def build(folder):
        mmexport_here("build", model, "-o", folder, "--target", "cpu", "--dtype", "fp32")

    return Pipeline(once(model.partition("/")[2], build))


def test_smolvlm2_samples_and_stamps_a_video_as_transformers_does(once):
    path, question = PHOTOS / "no_time_for_that_tiny.gif", "What happens?"
    with av.open(path) as file:
        frames = np.stack([each.to_ndarray(format="rgb24") for each in file.decode(video=0)])
        rate = float(file.streams.video[0].average_rate)
    timing = {"total_num_frames": len(frames), "fps": rate, "duration": len(frames) / rate}
    theirs = ask(question, {"video": frames, "metadata": timing})
    expected = source_model.answer(SMOLVLM2, theirs, 24)
    result = pipeline_of(once, SMOLVLM2).generate(ask(question, {"video": path}), max_new_tokens=24)
    assert result.video_sizes == [(512, 512, 2)]
    assert (result.prompt_tokens, result.token_ids) == (
        len(expected.prompt_ids),
        expected.token_ids,
    )


def test_granite_docling_reads_a_page_as_transformers_does(once):
    messages = ask(
        "Convert this page to docling.", photo(PHOTOS / "page.png").crop((0, 0, 384, 36))
    )
    expected = source_model.answer(DOCLING, messages, 24)
    result = pipeline_of(once, DOCLING).generate(messages, max_new_tokens=24)
    assert result.token_ids == expected.token_ids
    assert result.text.startswith("<doctag>")

"""A checkpoint's own multi-token-prediction head is exported, and drafts."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mmexport import Pipeline
from mmexport.export.build import build
from mmexport.export.options import BuildOptions, LimitOptions, QuantizationOptions
from mmexport.export.rebuild import rebuild
from mmexport.runtime.backends.ort import OrtBackend
from mmexport.runtime.backends.selection import Placement
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.enums import Precision, Scheme, Target
from mmexport.runtime.executor import speculation
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.options import LoadOptions
from mmexport.runtime.runners.drafter import DrafterRunner
from tests.helpers import drafters, kernel_lists
from tests.helpers.drafters import ANSWER_TOKENS, PENALTY, QUESTIONS
from tests.helpers.executions import CPU
from tests.helpers.families import short_answers
from tests.helpers.running import prompt_of
from tests.helpers.support import ask, copy_of

pytestmark = pytest.mark.slow

SETTINGS = {"max_new_tokens": ANSWER_TOKENS, "ignore_eos": True, "repetition_penalty": PENALTY}
ON_CPU = (Target.CPU,)


@pytest.fixture(autouse=True)
def real_proportions(monkeypatch):
    """A tiny drafter is as large as its decoder, so it would never pay to run it."""
    monkeypatch.setattr(speculation, "guess_cost", lambda decoder: 0.1)


@pytest.mark.parametrize("family", drafters.WRITERS)
def test_the_drafters_logits_equal_transformers_head(bundle, checkpoint, family):
    built, folder = bundle(family, "fp32", ON_CPU), checkpoint(family)
    model = Executor(built, Placement.on(OrtBackend(Target.CPU)), options=LoadOptions())
    decoder, prompt = model.decoder, prompt_of(model, QUESTIONS[1])
    inputs, tokens = drafters.inputs_of_head(folder, QUESTIONS[1])
    with torch.no_grad():
        expected = drafters.logits_of(drafters.head_of(folder), folder, inputs)
    decoder.prefill(prompt, model.tower.encode(prompt.media), PENALTY)
    decoder._penalties.fill(1)
    decoder._slots[0].penalty, done = 1, 0
    for count, rejected in ((1, 0), (2, 1), (1, 1), (2, 0), (1, 0)):
        decoder.verify([tokens[done:][:count] + [9] * rejected], 7)
        decoder.keep([count])
        done += count
        (guess,) = next(decoder.guesses([tokens[done]]))
        CPU.assert_close(guess.logits(), expected[done])


@pytest.mark.parametrize(
    ("family", "target", "kind"),
    [
        *((family, "cpu", None) for family in drafters.WRITERS),
        ("qwen3_5_mtp", "cuda", None),
        ("qwen3_5_mtp", "tensorrt-rtx", None),
        ("glm_ocr_mtp", "tensorrt-rtx", "primitive"),
    ],
)
def test_a_trained_head_drafts_what_n_grams_cannot(
    request, variant, checkpoint, family, target, kind
):
    targets = (Target.TENSORRT_RTX,) if kind else (Target.CUDA, Target.TENSORRT_RTX)
    built = variant(family, "fp32", kind, ON_CPU if target == "cpu" else targets)
    if target != "cpu":
        request.getfixturevalue("stand_in_gpu").accept_engines_of(built)
    pipeline = Pipeline(built.folder, target=target, devices=[1, 0, 2] if kind else None)
    with ThreadPoolExecutor(3) as pool:
        results = [pipeline.generate(each, **SETTINGS) for each in QUESTIONS]
        results += pool.map(lambda each: pipeline.generate(each, **SETTINGS), QUESTIONS)
    for messages, result in zip(QUESTIONS * 2, results, strict=True):
        assert result.token_ids == drafters.answer(checkpoint(family), messages)
    assert sum(result.accepted_tokens for result in results[:3]) >= 3 * ANSWER_TOKENS / 4
    assert any(result.accepted_tokens for result in results[3:])
    assert results[4].cached_tokens


def test_a_drafter_that_misses_is_seldom_run_and_0_does_not_load_it(bundle, monkeypatch):
    folder, runs, guesses = bundle("glm_ocr_mtp", "fp32", ON_CPU).folder, [], DrafterRunner.guesses
    monkeypatch.setenv("MMEXPORT_CPU_KERNELS", "0")  # the count below is for these passes' costs
    monkeypatch.setattr(DrafterRunner, "guesses", lambda *a: runs.append(1) or guesses(*a))
    settings = {"max_new_tokens": 300, "ignore_eos": True, "temperature": 5, "seed": 1}
    result = Pipeline(folder).generate(ask("Unseen."), **settings)
    assert 0 < len(runs) < 20
    plain = Pipeline(folder, draft_tokens=0)
    assert plain._executor.decoder.drafter is None
    assert plain.generate(ask("Unseen."), **settings).token_ids == result.token_ids


def test_a_quantised_bundles_drafter_has_8_bits_and_packed_engines(checkpoint, samples, tmp_path):
    wanted = QuantizationOptions(Scheme.W8A8, calibration=samples("glm_ocr"))
    options = BuildOptions(
        [Target.CPU, Target.TENSORRT_RTX], Precision.FP16, LimitOptions(700), quantization=wanted
    )
    source = Source(model=str(checkpoint("glm_ocr_mtp")))
    with short_answers():
        built, _ = build(source, tmp_path / "new", options, print)
    assert built.manifest.drafter.scheme == Scheme.INT8
    kernel_lists.check_decoder(built.manifest.drafter)
    pipeline = Pipeline(built.folder, target="cpu", draft_tokens=3)
    assert sum(pipeline.generate(each, **SETTINGS).accepted_tokens for each in QUESTIONS)


def test_a_tower_alone_has_no_drafter(bundle, tmp_path):
    folder = bundle("glm_ocr_mtp", "fp32", ON_CPU).folder
    built, _ = rebuild(folder, tmp_path / "tower", BuildOptions(only_tower=True), print)
    assert built.manifest.components == (built.manifest.tower,)
    assert not list(built.folder.glob("drafter*"))


def test_a_drafter_passes_its_probe_on_a_machine_that_did_not_build_it(
    bundle, checkpoint, tmp_path
):
    folder = copy_of(bundle("qwen3_5_mtp", "fp32", ON_CPU).folder, tmp_path)
    result = Pipeline(folder).generate(QUESTIONS[0], **SETTINGS)
    assert result.token_ids == drafters.answer(checkpoint("qwen3_5_mtp"), QUESTIONS[0])

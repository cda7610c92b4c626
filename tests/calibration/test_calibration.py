"""The rounding methods, the samples that they are given, and the quality report."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from mmexport.calibration import gptq, quantizer, smoothquant
from mmexport.calibration.calibrator import Calibrator
from mmexport.calibration.gptq import quantize_experts
from mmexport.calibration.observers import MatrixStatistics
from mmexport.calibration.rounding import InputRounding, round_to_nearest
from mmexport.calibration.samples import hold_out, read_samples
from mmexport.diagnostics.summary import describe
from mmexport.export.build import build
from mmexport.export.options import BuildOptions, LimitOptions, QuantizationOptions
from mmexport.export.rebuild import rebuild
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.enums import Lowering, Precision, Scheme, Target
from mmexport.runtime.errors import MMExportError
from tests.helpers import restored, source_model
from tests.helpers.executions import RTX
from tests.helpers.families import short_answers
from tests.helpers.running import (
    TOLERANCES,
    distance_from_source,
    graph_of,
    on_cpu,
    outputs_of,
    prompt_of,
)
from tests.helpers.support import (
    CAT,
    ask,
    contents,
    copy_of,
    error_of,
    mmexport,
    mmexport_here,
    photo,
)
from tests.references import ming_image

pytestmark = pytest.mark.slow

FP32 = torch.float32


def correlated_rows(count, width, seed=0):
    random = torch.Generator().manual_seed(seed)
    mixing = torch.randn(width, width, generator=random) / torch.arange(1, width + 1)[:, None]
    return torch.randn(count, width, generator=random) @ mixing


def error_on(rows, weight, restored):
    return ((rows @ restored - rows @ weight).norm() / (rows @ weight).norm()).item()


def built_with(folder, output, progress=print, targets=(Target.CPU,), options=(), **wanted):
    settings = {"limits": LimitOptions(700), "quantization": QuantizationOptions(**wanted)}
    options = BuildOptions(targets, **settings, **dict(options))
    return build(Source(model=str(folder)), output, options, progress)[0]


def test_gptq_equals_the_papers_row_by_row_update():
    """Equation 2 of Frantar et al., in fp64, with an inverse for every step."""
    torch.manual_seed(0)
    rows, weight = correlated_rows(500, 128), torch.randn(128, 24)
    rounded = gptq.gptq(weight, rows.T @ rows, "int4", FP32)
    hessian = (rows.T @ rows).double()
    hessian += gptq.DAMPING * hessian.diag().mean() * torch.eye(128)
    left, rest = hessian.diag().argsort(descending=True).tolist(), weight.double()
    levels = torch.zeros_like(rest)
    while left:
        inverse, row = hessian[left][:, left].inverse(), left[0]
        scale = rounded.scales[row // 64]
        levels[row] = (rest[row] / scale).round().clamp(-8, 7)
        rest[left] -= inverse[:, :1] * (rest[row] - levels[row] * scale) / inverse[0, 0]
        left.pop(0)
    assert (levels == rounded.values).float().mean() > 0.995  # one tie moves the rest of a column


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
def test_gptq_halves_plain_roundings_error_on_other_rows(kind):
    torch.manual_seed(0)
    (seen, other), weight = correlated_rows(2000, 100).chunk(2), torch.randn(100, 30)
    better = gptq.gptq(weight, seen.T @ seen, kind, FP32).dequantize(100)
    plain = round_to_nearest(weight, kind, FP32).dequantize(100)
    assert error_on(other, weight, better) < error_on(other, weight, plain) / 2


def test_smoothing_moves_an_outlying_channel_into_the_weights():
    torch.manual_seed(0)
    rows, weight = torch.randn(600, 64), torch.randn(64, 32)
    rows[:, 3] *= 200
    weight[3] /= 200
    seen = MatrixStatistics(64, rows.device, with_hessian=True)
    seen.add(rows)
    smooth = smoothquant.int8_input(weight, seen, FP32)
    plain = InputRounding("int8", torch.tensor(1 / 127))
    restored = round_to_nearest(weight / smooth.factors[:, None], "int8", FP32).dequantize(64)
    exact = rows @ weight
    assert (smooth.rounded(rows) @ restored - exact).norm() < 0.03 * exact.norm()
    assert (plain.rounded(rows) @ weight - exact).norm() > 0.2 * exact.norm()


def test_each_routed_expert_is_fitted_to_its_own_rows_or_else_rounded_plainly():
    torch.manual_seed(0)
    gate_up, down = torch.randn(3, 128, 64) / 8, torch.randn(3, 64, 64) / 8
    own = [correlated_rows(400, 64, seed) for seed in (1, 2)]
    shares = torch.eye(3)[:2].repeat_interleave(400, dim=0)
    routed = torch.cat([torch.cat(own), shares], dim=1)
    ((first, _), (second, _)), unseen = quantize_experts(gate_up, down, routed, True, FP32)
    restored, plain = first.dequantize(64), round_to_nearest(gate_up.mT, "int4", FP32)
    for expert in (0, 1):
        fitted, unfitted = (
            error_on(own[rows], gate_up[expert].T, restored[expert])
            for rows in (expert, 1 - expert)
        )
        assert fitted < error_on(own[expert], gate_up[expert].T, plain.dequantize(64)[expert]) / 2
        assert fitted < unfitted / 2
    assert unseen == 1
    assert torch.equal(first.values[2], plain.values[2])
    assert torch.equal(second.values[2], round_to_nearest(down.mT, "int4", FP32).values[2])


def test_experts_as_wide_as_whole_blocks_take_4_bits(samples, tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "num_hidden_layers": 4}
    config = ming_image.TINY | {"llm_config": ming_image.TINY["llm_config"] | sizes}
    (folder := tmp_path / "checkpoint").mkdir()
    ming_image.write(folder, config)
    wanted = {"decoder": Scheme.INT4, "calibration": samples("ming_image")}
    built = built_with(folder, tmp_path / "bundle", targets=[Target.CPU, RTX], **wanted)
    nodes = graph_of(built, built.manifest.decoder, Target.CPU)
    assert {n.attributes.get_int("expert_weight_bits") for n in nodes if n.op_type == "QMoE"} == {4}
    same_weights = restored.write_restored(built, tmp_path / "restored")
    for target in built.manifest.targets:
        model = on_cpu(built, target)
        assert distance_from_source(model, lambda _: folder, "ming_image") < TOLERANCES["int4"]
        error = distance_from_source(model, lambda _: same_weights, "ming_image")
        assert error < TOLERANCES["int8"]


def test_cogvlm2s_two_experts_each_see_their_own_rows_and_the_answers(
    checkpoint, samples, tmp_path, monkeypatch
):
    counts, study = {}, quantizer.Quantizer.observe

    def counting(self, stop, seen):
        if "qkv" in seen.matrices:
            counts[self._name] = len(seen.matrices["qkv"].rows)
        study(self, stop, seen)

    monkeypatch.setattr(quantizer.Quantizer, "observe", counting)
    monkeypatch.setattr("mmexport.calibration.calibrator.ANSWER_TOKENS", 5)
    folder, path = checkpoint("cogvlm2"), samples("cogvlm2")
    built = built_with(folder, tmp_path / "bundle", decoder=Scheme.INT8, calibration=path)
    model, specs = on_cpu(built, Target.CPU), built.manifest.media
    prompts = [
        model.prompt_builder(s.turns(specs)) for s in hold_out(read_samples(path, specs, 64))[0]
    ]
    image_rows = sum((prompt.merge_index >= 0).sum() - 1 for prompt in prompts)
    assert counts["media_decoder"] == image_rows
    assert counts["decoder"] == sum(map(len, prompts)) - image_rows + 4 * len(prompts)


def test_the_report_is_that_of_held_out_samples_against_the_source(quantized, checkpoint, samples):
    built = quantized("qwen2_vl", "int4", "fp32")
    path, model, quality = samples("qwen2_vl"), on_cpu(built, Target.CPU), built.manifest.quality
    used, held = hold_out(read_samples(path, built.manifest.media, 64))
    assert (len(used), quality.samples) == (built.manifest.decoder.export.quantization.samples, 2)
    assert not set(used) & set(held)
    ours, theirs = [], []
    for sample in held:
        image, text = sample.messages()[0]["content"]
        messages = ask(text["text"], photo(path.parent / image["image"]))
        expected = source_model.answer(checkpoint("qwen2_vl"), messages, 128)
        ours += outputs_of(model, prompt_of(model, messages), expected.token_ids[:-1])
        theirs += list(expected.logits)
    ours, theirs = (torch.tensor(np.array(each)).log_softmax(1) for each in (ours, theirs))
    assert quality.tokens == len(ours)
    divergences = (theirs.exp() * (theirs - ours)).sum(1).numpy()
    assert quality.kl == pytest.approx(divergences.mean(), 0.02)
    assert quality.top_1 == pytest.approx((ours.argmax(1) == theirs.argmax(1)).numpy().mean(), 0.03)
    text = describe(built)
    assert f"top-1 agreement {quality.top_1:.3f}, KL {quality.kl:.4f}" in text
    assert re.search(r"int4, calibrated on 6 samples; .* kept at 8 bits; \d+% of fp32", text)
    assert re.search(r"worst +layers\.\d", text)


def test_max_kl_discards_a_worse_bundle_and_unchanged_samples_are_not_studied_again(
    quantized, checkpoint, samples, tmp_path
):
    original = quantized("qwen2_vl", "int8", "fp32")
    folder, kl = copy_of(original.folder, tmp_path), original.manifest.quality.kl
    data = shutil.copytree(samples("qwen2_vl").parent, tmp_path / "data")
    wanted, said = {"calibration": data / "requests.jsonl", "max_kl": 2 * kl}, []
    built_with(checkpoint("qwen2_vl"), folder, said.append, decoder=Scheme.INT8, **wanted)
    assert not any("calibrating" in line for line in said)

    before = contents(folder)
    with pytest.raises(MMExportError, match=rf"its KL is .* --max-kl is {2 * kl:g}"):
        built_with(checkpoint("qwen2_vl"), folder, decoder=Scheme.INT4, **wanted)
    assert contents(folder) == before
    strict = BuildOptions(quantization=QuantizationOptions(max_kl=kl / 2))
    with pytest.raises(MMExportError, match="its KL is"):
        rebuild(folder, None, strict, print)

    photo(CAT, (140, 60)).save(data / "astronaut.png")
    built_with(checkpoint("qwen2_vl"), folder, said.append, decoder=Scheme.INT8, **wanted)
    assert any("calibrating" in line for line in said)


def test_without_samples_8_bits_are_rounded_plainly_and_say_so(checkpoint, tmp_path):
    arguments = "--quantize", "int8", "--tower-quantize", "none", "--max-context", 48
    run = mmexport_here("build", checkpoint("qwen2_vl"), "-o", tmp_path / "bundle", *arguments)
    assert "without --calibration, weights are rounded plainly" in run.stderr
    assert re.findall(r"scheme +(\w+), plain rounding", run.stdout) == ["int8"]
    assert "one synthetic sample" in run.stdout


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_asr"])
def test_without_samples_4_bits_are_fitted_to_the_models_own_text(
    checkpoint, tmp_path, monkeypatch, family
):
    texts, answered = [], Calibrator._answered
    monkeypatch.setattr("mmexport.calibration.synthetic.COUNT", 5)
    monkeypatch.setattr(Calibrator, "_answered", lambda *a: texts.extend(answered(*a)) or texts)
    with short_answers():
        built = built_with(checkpoint(family), tmp_path / "new", print, decoder=Scheme.INT4)
    ends = set(built.manifest.sampling.end_token_ids)
    answers = [tuple(text.token_ids[-23:]) for text in texts[1:]]
    assert len(set(answers)) == 5
    assert not any(ends.intersection(each) for each in answers)
    assert built.manifest.decoder.export.quantization.samples == 5
    assert built.manifest.tower.export.quantization.samples == 0  # it saw no real media


def test_a_folder_calibrates_a_tower_for_a_gpu_that_is_elsewhere(checkpoint, samples, tmp_path):
    options = {"only_tower": True, "engines": False, "lowering": Lowering.PRIMITIVE}
    wanted = {"tower": Scheme.W8A8, "calibration": samples("qwen2_vl").parent}
    options["precision"], targets = Precision.BF16, [Target.TENSORRT]
    built = built_with(checkpoint("qwen2_vl"), tmp_path / "new", print, targets, options, **wanted)
    assert built.manifest.tower.export.quantization.samples == 6
    assert built.manifest.quality.measured_on == "torch with the bundle's weights"
    assert 0.005 < built.manifest.quality.rows_error < TOLERANCES["w8a8"]


def test_a_quantised_bundle_cannot_get_its_floats_back(quantized, tmp_path):
    floats = BuildOptions(quantization=QuantizationOptions(Scheme.NONE))
    with pytest.raises(MMExportError, match="is int8: its floats need the checkpoint"):
        rebuild(quantized("qwen2_vl", "int8", "fp32").folder, tmp_path / "new", floats, print)


def test_a_jsonl_file_as_windows_saves_it_gives_the_same_samples(bundle, samples, tmp_path):
    clean, specs = samples("qwen2_vl"), bundle("qwen2_vl").manifest.media
    saved = copy_of(clean.parent, tmp_path) / clean.name
    saved.write_bytes(b"\xef\xbb\xbf" + clean.read_bytes().replace(b"\n", b"\r\n \r\n"))
    first, second = (read_samples(path, specs, 64) for path in (clean, saved))
    assert [each.messages() for each in first] == [each.messages() for each in second]
    assert all(each.turns(specs)[0].media for each in second)
    assert second[1].label.endswith("line 3")


def test_only_samples_with_media_are_held_out(bundle, tmp_path):
    lines = [json.dumps(ask(str(n), *[str(CAT)] * (n > 5))) for n in range(8)]
    (path := tmp_path / "requests.jsonl").write_text("\n".join(lines))
    used, held = hold_out(read_samples(path, bundle("qwen2_vl").manifest.media, 64))
    assert [sum(each.has_media for each in side) for side in (used, held)] == [1, len(held)]


GOOD = json.dumps({"messages": ask("What is this?", str(CAT))})


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([GOOD, "", "{oops"], "line 3: it is not JSON"),
        ([GOOD, '{"prompt": "Hi"}'], "line 2: it has no messages"),
        ([GOOD, json.dumps(ask("Hi", "gone.png"))], "line 2: .*gone.png"),
        ([GOOD, json.dumps(ask("~" * 800)), GOOD], "line 2: prompt has"),
        ([GOOD, *[json.dumps(ask("Hi"))] * 3], "one calibration sample with media"),
        ([], "holds no requests"),
        ([json.dumps(ask("Hi"))] * 4, "hold no image or video"),
    ],
)
def test_bad_samples_are_named_before_any_work(checkpoint, tmp_path, lines, message):
    (path := tmp_path / "requests.jsonl").write_text("\n".join(lines))
    said, wanted = [], {"decoder": Scheme.INT8, "calibration": path}
    with pytest.raises(MMExportError, match=message):
        built_with(checkpoint("qwen2_vl"), tmp_path / "bundle", said.append, **wanted)
    assert not any("weights" in line for line in said)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        (QuantizationOptions(Scheme.W8A8), "w8a8 sets its scales from samples"),
        (QuantizationOptions(tower=Scheme.FP8), "fp8 sets its scales from samples"),
        (QuantizationOptions(calibration=CAT.parent), "--calibration has no effect"),
        (QuantizationOptions(Scheme.INT8, calibration=CAT), "a folder of media, or a JSONL file"),
        (QuantizationOptions(max_kl=1), "--max-kl applies only"),
    ],
)
def test_options_that_cannot_apply_are_refused(checkpoint, tmp_path, wanted, message):
    options = replace(BuildOptions([Target.CPU]), quantization=wanted)
    with pytest.raises(MMExportError, match=message):
        build(Source(model=str(checkpoint("qwen2_vl"))), tmp_path / "bundle", options, print)


def test_a_bundle_cannot_be_quantised(bundle, tmp_path):
    run = mmexport("build", bundle("qwen2_vl").folder, "-o", tmp_path / "new", "--quantize", "int8")
    assert "need the checkpoint" in error_of(run)

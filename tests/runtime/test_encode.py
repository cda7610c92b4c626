"""`encode`, and its results in place of the media."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from mmexport import MMExportError, Pipeline, Tower
from mmexport.export.options import BuildOptions, LimitOptions
from mmexport.export.rebuild import rebuild
from mmexport.runtime.bundle.preprocessing import KINDS
from mmexport.runtime.enums import Target
from mmexport.runtime.media.io.embeddings import fingerprint_of, save_arrays
from tests.helpers import families, source_model
from tests.helpers.families import FAMILIES, conversations
from tests.helpers.media_files import write_video
from tests.helpers.support import (
    CAT,
    ROCKET,
    ask,
    copy_of,
    error_of,
    mmexport,
    overwrite_weight,
    pan,
    photo,
    speech,
)


def pipeline_of(bundle, family):
    return Pipeline(bundle(family).folder, target="cpu")


def with_embeddings(pipeline, turn):
    *media, text = turn["content"]
    if not media:
        return turn
    kind = next(kind for kind in KINDS if kind in media[0])
    return turn | {"content": [{kind: pipeline.encode([turn])}, text]}


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings_give_the_same_result_without_the_tower(bundle, family, monkeypatch):
    pipeline = pipeline_of(bundle, family)

    def result_of(messages):
        if family == "ming_image":
            return pipeline.encode(messages)["final_hidden_states"].tolist()
        result = pipeline.generate(messages, max_new_tokens=8, temperature=0)
        return result.token_ids, result.prompt_tokens, result.image_sizes, result.video_sizes

    originals = conversations(family)[1:]
    expected = list(map(result_of, originals))
    replaced = [[with_embeddings(pipeline, turn) for turn in messages] for messages in originals]
    monkeypatch.setattr("mmexport.runtime.runners.tower.TowerRunner.run", None)
    assert list(map(result_of, replaced)) == expected


def test_rows_and_grid_are_those_of_transformers_and_its_own_are_taken(bundle, checkpoint):
    pipeline, folder = pipeline_of(bundle, "qwen2_5_vl"), checkpoint("qwen2_5_vl")
    messages = ask("Say.", photo(CAT))
    inputs = source_model.inputs_for(folder, messages)
    grid = inputs["image_grid_thw"]
    rows = source_model.model_of(folder).model.visual(inputs["pixel_values"], grid).pooler_output
    ours = pipeline.encode(messages)
    np.testing.assert_allclose(ours["media_embeds"], rows.detach(), atol=2e-4)
    assert ours["grid_thw"].tolist() == grid.tolist()
    theirs = {"image": {"media_embeds": rows.detach(), "grid_thw": grid}}
    answer = pipeline.generate(ask("Say.", theirs), max_new_tokens=6)
    assert answer.token_ids == source_model.answer(folder, messages, 6).token_ids


def test_encoded_audio_is_transcribed_window_by_window(bundle):
    pipeline, samples = pipeline_of(bundle, "glm_asr"), speech(6)
    segments = pipeline.transcribe(
        pipeline.encode(ask("", {"audio": samples})), max_new_tokens=4
    ).segments
    alone = [pipeline.transcribe(part, max_new_tokens=4) for part in np.split(samples, [64000])]
    assert [segment.token_ids for segment in segments] == [each.token_ids for each in alone]
    assert [(segment.start, segment.end) for segment in segments] == [(0, 4), (4, 6)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: a.update(media_embeds=a["media_embeds"][:, :50]), r"\(35, 50\).*\(35, 96\)"),
        (lambda a: a.update(grid_thw=a["grid_thw"] * 2), r"expects \(280, 96\)"),
        (lambda a: a.update(media_tokens=np.array([3])), "35 rows are not the"),
        (lambda a: a.update(media_kinds=np.array([2])), "takes no audio"),
        (lambda a: a.update(media_kinds=np.array([7])), "media_kinds holds 7"),
        (lambda a: a.update(media_embeds=torch.ones(2, 2, requires_grad=True)), "detach"),
        (lambda a: a.pop("grid_thw"), "no usable grid_thw"),
        (lambda a: a["media_embeds"].fill(np.inf), "NaN or infinity"),
    ],
)
def test_embeddings_that_do_not_fit_are_refused(bundle, change, message):
    pipeline = pipeline_of(bundle, "qwen2_vl")
    arrays = pipeline.encode(ask("", CAT))
    change(arrays)
    with pytest.raises(MMExportError, match=message):
        pipeline.generate(ask("Say.", {"image": arrays}))


@pytest.mark.parametrize("component", ["tower", "decoder"])
def test_embeddings_are_refused_by_another_tower_and_taken_by_another_decoder(
    bundle, tmp_path, component, unprobed
):
    folder, file = bundle("qwen2_vl").folder, tmp_path / "cat.safetensors"
    arrays = pipeline_of(bundle, "qwen2_vl").encode(ask("", CAT))
    save_arrays(arrays, file)
    (output,) = Tower(folder, backend="cpu")([CAT])
    bare = {"media_embeds": output.rows, "grid_thw": [output.grid]}
    name = {"tower": "ln_q.weight", "decoder": "embed_tokens.weight"}[component]
    overwrite_weight(tuned := copy_of(folder, tmp_path), component, name, np.negative)
    pipeline = Pipeline(tuned, target="cpu")

    def tokens(saved):
        return pipeline.generate(ask("Say.", {"image": saved}), max_new_tokens=2).token_ids

    expected = tokens(bare)
    for saved in (file, arrays, bare | {"fingerprint": output.fingerprint}):
        if component == "decoder":
            assert tokens(saved) == expected
            continue
        for use in (tokens, lambda saved: pipeline.encode(ask("", {"image": saved}))):
            with pytest.raises(MMExportError, match="came from another bundle"):
                use(saved)


@pytest.mark.parametrize(
    ("change", "is_same"),
    [
        (lambda m: m["media"]["image"]["pixels"].update(mean=(0, 0, 0)), False),
        (lambda m: m["media"]["image"].update(max_pixels=9999), False),
        (lambda m: m["media"]["video"].update(fps=7), False),
        (lambda m: m["digests"].update({"tower.portable.onnx": "0"}), False),
        (lambda m: m["media"].update(max_images=1), True),
    ],
)
def test_the_fingerprint_covers_the_preprocessing_and_the_graph(bundle, change, is_same):
    manifest = bundle("qwen2_vl").manifest
    change(fields := manifest.model_dump())
    other = fingerprint_of(manifest.model_validate(fields))
    assert np.array_equal(other, fingerprint_of(manifest)) == is_same


@pytest.mark.slow
def test_a_rebuilt_tower_keeps_its_fingerprint(bundle, tmp_path):
    whole, limits = bundle("qwen2_vl"), LimitOptions(max_context=512)
    options = BuildOptions([Target.CPU], limits=limits, only_tower=True, engines=False)
    tower, _ = rebuild(whole.folder, tmp_path / "tower", options, print)
    assert np.array_equal(fingerprint_of(tower.manifest), fingerprint_of(whole.manifest))


def test_saving_again_keeps_a_files_permissions_and_a_link_to_it(tmp_path):
    file, link = tmp_path / "a.safetensors", tmp_path / "link.safetensors"
    file.touch(0o640)
    link.symlink_to(file)
    save_arrays({"a": np.arange(2)}, link)
    assert load_file(file)["a"].tolist() == [0, 1]
    assert link.stat().st_mode & 0o777 == 0o640


@pytest.mark.slow
def test_run_takes_what_encode_wrote_and_never_loads_the_tower(bundle, tmp_path):
    folder, output = copy_of(bundle("qwen2_5_vl").folder, tmp_path), tmp_path / "out.safetensors"
    video = write_video(tmp_path / "a.mkv", pan(20, (84, 56)), rate=4)
    media = ["--image", CAT, ROCKET, "--video", video, "--fps", 3, "--max-frames", 6]
    run = ["run", folder, "--target", "cpu", "--prompt", "Say.", "--max-new-tokens", 8, "--json"]
    expected = json.loads(mmexport(*run, *media).stdout)
    assert expected["video_sizes"] == [[84, 56, 6]]
    assert "grid_thw" in mmexport("encode", folder, "--target", "cpu", *media, "-o", output).stdout
    (folder / "tower.weights").unlink()
    assert (
        json.loads(mmexport(*run, "--image", output).stdout)["token_ids"] == expected["token_ids"]
    )


@pytest.mark.slow
def test_the_command_writes_ming_images_states(bundle, checkpoint, tmp_path):
    folder, output = bundle("ming_image").folder, tmp_path / "out.safetensors"
    command = ["--target", "cpu", "--prompt", "A hat.", "--image", CAT]
    assert mmexport("encode", folder, *command, "-o", output).returncode == 0
    expected = families.expected("ming_image", checkpoint, ask("A hat.", photo(CAT)), 0)
    for name in ("media_embeds", "query_states", "direct_states", "final_hidden_states"):
        np.testing.assert_allclose(load_file(output)[name], getattr(expected, name), atol=1e-3)
    assert "writes no text: use encode" in error_of(mmexport("run", folder, *command))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", "Say.", "-o", "out.safetensors"], "needs image or video input"),
        (["--image", CAT, "-o", "out.png"], "give a .safetensors file"),
        (["--image", CAT, "--fps", 2, "-o", "out.safetensors"], "need --video"),
        (["--image", "missing.safetensors", "-o", "out.safetensors"], "missing.safetensors"),
    ],
)
def test_a_bad_command_writes_nothing(bundle, tmp_path, arguments, message):
    process = mmexport("encode", bundle("qwen2_vl").folder, *arguments, cwd=tmp_path)
    assert message in error_of(process)
    assert not list(tmp_path.iterdir())

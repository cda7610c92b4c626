"""Reading audio, its features, and transcribing it in pieces."""

import base64
import itertools
import json
import os
import threading
from fractions import Fraction

import av
import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from mmexport import MMExportError, Pipeline
from mmexport.runtime.executor.scheduler import Scheduler
from mmexport.runtime.executor.transcription import cut_at_pauses, language_name, separator
from mmexport.runtime.inputs.messages import read_messages
from mmexport.runtime.media.processors.audio import WindowedAudio, token_count
from mmexport.runtime.runners.decoder import DecoderRunner
from tests.helpers import source_model
from tests.helpers.media_files import numbered_frames, write_audio, write_video
from tests.helpers.support import ask, error_of, mmexport, speech

RATE = 16000
TRANSCRIBE = "Please transcribe this audio into text"


@pytest.fixture(scope="module")
def pipeline(bundle):
    return Pipeline(bundle("glm_asr").folder, target="cpu")


@pytest.fixture(scope="module")
def published_spec(bundle):
    spec = bundle("glm_asr").manifest.media.audio
    return spec.model_copy(update={"window_samples": 30 * RATE, "mel_bins": 128})


def samples_of(part):
    (recording,) = read_messages(ask("", part))[0].media
    return np.concatenate(list(recording.blocks(RATE)))


def tone(rate):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout", "channels"),
    [
        ("a.wav", "pcm_u8", 8000, "mono", 1),
        ("a.wav", "pcm_s24le", 96000, "7.1", 8),
        ("a.flac", "flac", 44100, "stereo", 2),
        ("a.mp3", "libmp3lame", 22050, "stereo", 2),
        ("a.m4a", "aac", 48000, "stereo", 2),
        ("a.ogg", "libopus", 48000, "mono", 1),
    ],
)
def test_any_format_gives_the_same_sound(tmp_path, name, codec, rate, layout, channels):
    path = write_audio(tmp_path / name, np.tile(tone(rate)[:, None], channels), rate, codec, layout)
    samples = samples_of({"audio": path.rename(tmp_path / "wrong: é.TXT")})
    assert len(samples) == pytest.approx(RATE, abs=400)  # a codec pads its last frame
    np.testing.assert_allclose(samples[2000:14000], tone(RATE)[2000:14000], atol=0.03)


def test_a_tag_in_a_legacy_encoding_is_passed_over(tmp_path):
    clean = write_audio(tmp_path / "a.wav", tone(RATE), RATE, "pcm_f32le").read_bytes()
    tagged = clean.replace(b"Lavf", "Café".encode("latin-1"))
    assert tagged != clean
    np.testing.assert_array_equal(samples_of({"audio": tagged}), samples_of({"audio": clean}))


@pytest.mark.parametrize(
    "part",
    [
        {"audio": tone(RATE)},
        {"audio": tone(44100), "sampling_rate": 44100},
        {"audio": np.int16(tone(RATE) * 32768)},
        {"audio": np.stack([2 * tone(RATE), 0 * tone(RATE)])},
        {"audio": np.stack([2 * tone(RATE), 0 * tone(RATE)], axis=1)},
    ],
)
def test_arrays_are_scaled_mixed_and_resampled(part):
    np.testing.assert_allclose(samples_of(part)[50:-50], tone(RATE)[50:-50], atol=1e-3)


@pytest.mark.parametrize(
    ("change", "seconds"), [(lambda b: b + bytes(4096), 3), (lambda b: b * 2, 6)]
)
def test_padding_and_tags_inside_an_mp3_are_passed_over(tmp_path, change, seconds):
    encoded = write_audio(tmp_path / "a.mp3", speech(3), RATE, "libmp3lame").read_bytes()
    assert len(samples_of({"audio": change(encoded)})) / RATE == pytest.approx(seconds, abs=0.2)


def film_with_sound_at(path, codec, stretches):
    """A film of 20 s, which has a tone only in each (start, seconds) of `stretches`."""
    with av.open(str(path), "w") as film:
        pictures = film.add_stream("mpeg4", 1, width=16, height=16)
        track, packets = film.add_stream(codec, RATE, layout="mono"), []
        for second, pixels in enumerate(numbered_frames(20, (16, 16))):
            (frame := av.VideoFrame.from_ndarray(pixels, "rgb24")).pts = second
            packets += pictures.encode(frame)
        for start, seconds in stretches:
            samples = np.float32(np.resize(tone(RATE), round(seconds * RATE)))
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.rate, frame.time_base, frame.pts = RATE, Fraction(1, RATE), round(start * RATE)
            packets += track.encode(frame)
        film.mux(sorted([*packets, *track.encode()], key=lambda p: p.pts * p.time_base))
    return path


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "pcm_s16le"), ("a.ts", "mp2")])
@pytest.mark.parametrize("starts", [[2, 4, 17], [3, 18], [12]])
def test_a_late_start_and_gaps_are_silence(tmp_path, name, codec, starts):
    path = film_with_sound_at(tmp_path / name, codec, [(start, 1.152) for start in starts])
    samples = samples_of({"audio": path})
    assert len(samples) / RATE == pytest.approx(starts[-1] + 1.152, abs=0.05)
    middles = samples[: (starts[-1] + 1) * RATE].reshape(-1, RATE)[:, 8000:8800]
    assert np.flatnonzero(middles.max(axis=1) > 0.2).tolist() == starts


def test_a_transcript_keeps_the_films_times_and_skips_its_silence(pipeline, tmp_path):
    stretches = [(3, 1), (4.5, 1), (9, 0.02), (14, 2)]
    path = film_with_sound_at(tmp_path / "a.mkv", "pcm_s16le", stretches)
    times = [(s.start, s.end) for s in pipeline.transcribe(path, max_new_tokens=1).segments]
    np.testing.assert_allclose(times, [(3, 5.5), (9, 9.02), (14, 16)], atol=0.002)


def test_a_jump_between_joined_recordings_takes_no_time(tmp_path):
    first, second = (
        write_audio(tmp_path / "a.ts", speech(2), RATE, "mp2", options=options).read_bytes()
        for options in ({}, {"output_ts_offset": "500"})
    )
    for joined in first + second, second + first, first + first:
        assert len(samples_of({"audio": joined})) / RATE == pytest.approx(4, abs=0.1)


def test_a_pipe_is_read_whole(tmp_path):
    encoded = write_audio(tmp_path / "a.wav", speech(3), RATE, "pcm_f32le").read_bytes()
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[encoded], daemon=True).start()
    np.testing.assert_array_equal(samples_of({"audio": pipe}), speech(3))


def test_openais_form_is_read(tmp_path):
    encoded = base64.b64encode(
        write_audio(tmp_path / "a.wav", tone(RATE), RATE, "pcm_f32le").read_bytes()
    )
    part = {"type": "input_audio", "input_audio": {"data": encoded.decode(), "format": "wav"}}
    np.testing.assert_array_equal(samples_of(part), np.float32(tone(RATE)))


@pytest.mark.parametrize("seconds", [0.1, 7.3, 30])
def test_features_equal_whispers(published_spec, seconds):
    extractor, samples = transformers.WhisperFeatureExtractor(128), speech(seconds)
    (expected,) = extractor(samples, sampling_rate=RATE)["input_features"]
    (inputs,) = WindowedAudio(published_spec, samples).tower_batches(1)
    np.testing.assert_allclose(inputs["features"][0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("samples", "tokens"), [(960, 0), (961, 1), (RATE, 12), (30 * RATE, 375), (480961, 376)]
)
def test_token_counts(published_spec, samples, tokens):
    assert token_count(published_spec, samples) == tokens


@pytest.mark.parametrize(
    ("seconds", "pauses", "cuts"),
    [(29.9, [25], []), (30, [25], []), (30.1, [5, 25], [25]), (62, [22, 31, 50], [22, 50])],
)
def test_long_audio_is_cut_in_its_pauses(seconds, pauses, cuts):
    samples = speech(seconds)
    for pause in pauses:
        samples[int((pause - 0.15) * RATE) : int((pause + 0.15) * RATE)] *= 0.01
    lengths = [len(piece) for piece in cut_at_pauses(np.array_split(samples, 50), 30 * RATE, RATE)]
    assert np.cumsum(lengths)[:-1] / RATE == pytest.approx(cuts, abs=0.06)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 20000), st.integers(1, 40), st.sampled_from([0, 1]))
def test_pieces_join_to_the_whole_and_fit_a_window(length, blocks, loudness):
    samples = loudness * np.random.default_rng(length).normal(size=length).astype(np.float32)
    cut = list(cut_at_pauses(np.array_split(samples, blocks), 3000, 100))
    np.testing.assert_array_equal(np.concatenate(cut), samples)
    assert all(min(length, 100) <= len(piece) <= 3000 for piece in cut)


@pytest.mark.parametrize(
    ("language", "instruction"), [(None, TRANSCRIBE), ("fr", "translate the speech to French")]
)
def test_each_piece_is_transformers_answer_with_its_own_budget(
    pipeline, checkpoint, monkeypatch, language, instruction
):
    samples, batch_sizes, decode = speech(15), set(), DecoderRunner.decode
    monkeypatch.setattr(
        DecoderRunner, "decode", lambda self, ids: batch_sizes.add(len(ids)) or decode(self, ids)
    )
    step = Scheduler.step

    def once_three_are_ready(self):  # or an answer this short would end before the next begins
        if batch_sizes or sum(request.is_ready for request in self._waiting) == 3:
            step(self)

    monkeypatch.setattr(Scheduler, "step", once_three_are_ready)
    result = pipeline.transcribe(samples, translate_to=language, max_new_tokens=5)
    segments = result.segments
    assert (segments[0].start, segments[-1].end, max(batch_sizes)) == (0, 15, 3)
    assert all(a.end == b.start for a, b in itertools.pairwise(segments))
    for segment in segments:
        assert segment.end - segment.start <= 4
        piece = samples[round(segment.start * RATE) : round(segment.end * RATE)]
        expected = source_model.answer(checkpoint("glm_asr"), ask(instruction, {"audio": piece}), 5)
        assert (segment.token_ids, segment.cut_off) == (expected.token_ids, True)
    assert result.finish_reason == "length"
    assert "".join(result.text.split()) == "".join("".join(s.text for s in segments).split())


def test_transcription_takes_more_than_the_context_and_a_prompt_does_not(pipeline):
    audio = {"audio": speech(62)}
    result = pipeline.generate([{"role": "user", "content": [audio]}], max_new_tokens=2)
    assert result.segments[-1].end == 62
    assert "".join(pipeline.stream(ask("", audio), max_new_tokens=2)) == result.text
    with pytest.raises(MMExportError, match=r"longer than the 56 s.*without a prompt"):
        pipeline.generate(ask("Say.", audio))


def test_a_piece_that_ends_by_itself_is_not_cut_off(pipeline):
    samples, settings = np.append(speech(3.5), np.zeros(RATE)), {"repetition_penalty": 3}
    first, second = pipeline.transcribe(samples, max_new_tokens=30, **settings).segments
    stop = next(character for character in first.text if character not in second.text)
    segments = pipeline.transcribe(samples, max_new_tokens=30, stop=stop, **settings).segments
    assert [segment.cut_off for segment in segments] == [False, True]


@pytest.mark.parametrize(
    ("before", "after", "between"),
    [("end.", "Next", " "), ("end ", "next", ""), ("你好。", "再见", ""), ("안녕", "하세요", " ")],
)
def test_pieces_are_joined_as_their_script_is_written(before, after, between):
    assert separator(before, " ", after) == between


@pytest.mark.parametrize(
    ("typed", "name"),
    [("zh", "Chinese"), ("EL", "Greek"), ("german", "German"), ("Mandarin", "Mandarin")],
)
def test_languages_are_named_in_english(typed, name):
    assert language_name(typed) == name


@pytest.mark.parametrize(
    ("audio", "options", "message"),
    [
        (np.zeros(960), {}, r"too short: it lasts 0.060 s.*more than 0.060 s"),
        (np.zeros(0), {}, "too short"),
        (np.full(RATE, np.nan), {}, "NaN"),
        (np.zeros(RATE, np.int64), {}, "int64"),
        (np.zeros((100, 100)), {}, r"\(100, 100\)"),
        (np.zeros(RATE), {"sampling_rate": 16}, "sampling_rate is 16"),
        (np.zeros(RATE), {"translate_to": "xx"}, "'xx' is not a language"),
        ("missing.wav", {}, "audio missing.wav: No such file"),
        (b"text", {}, "cannot read the audio"),
    ],
)
def test_bad_audio_gives_a_message_and_the_next_request_works(pipeline, audio, options, message):
    with pytest.raises(MMExportError, match=message):
        pipeline.transcribe(audio, **options)
    assert pipeline.transcribe(np.zeros(961), max_new_tokens=1).token_ids


def test_a_silent_film_has_no_audio(pipeline, tmp_path):
    with pytest.raises(MMExportError, match="no audio track"):
        pipeline.transcribe(write_video(tmp_path / "a.mkv", numbered_frames(2)))


@pytest.mark.slow
def test_the_command_transcribes_each_file_and_reports_cut_offs(bundle, pipeline, tmp_path):
    files = [write_audio(tmp_path / f"{n}.wav", speech(n), RATE, "pcm_f32le") for n in (6, 2)]
    command = ["run", bundle("glm_asr").folder, "--target", "cpu", "--max-new-tokens", 3]
    command += ["--audio", *files, "--translate-to", "de"]
    result = json.loads(mmexport(*command, "--json").stdout)
    alone = [pipeline.transcribe(f, translate_to="German", max_new_tokens=3) for f in files]
    assert result["text"] == "\n".join(each.text for each in alone)
    assert [segment["recording"] for segment in result["segments"]] == [0, 0, 1]
    assert "0.0-2.0 s" in mmexport(*command).stderr
    assert "needs audio, and no prompt" in error_of(mmexport(*command, "--prompt", "Say."))

"""Seeded property tests of the parsers, and of positions."""

import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmexport import MMExportError
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.inputs.messages import INLINE, read_messages
from mmexport.runtime.inputs.prompt import position_ids
from mmexport.runtime.media.processors.base import Span
from mmexport.runtime.sampling.params import SamplingParams, Settings, params_from_json
from tests.helpers.support import seeded

pytestmark = pytest.mark.slow

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)


def json_with(words):
    words = st.sampled_from(sorted(words))
    return st.recursive(
        SCALARS | words, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner)
    )


@seeded
@given(st.data())
def test_a_changed_manifest_opens_as_it_is_or_is_called_damaged(bundle, tmp_path_factory, data):
    fields = place = json.loads(bundle("qwen2_5_vl").file("manifest.json").read_bytes())
    while True:
        key = data.draw(st.sampled_from([*place] if isinstance(place, dict) else range(len(place))))
        if not (
            place[key] and isinstance(place[key], dict | list) and data.draw(st.integers(0, 4))
        ):
            break
        place = place[key]
    place[key] = data.draw(json_with(["name", "min"]))
    folder = tmp_path_factory.mktemp("manifest")
    (folder / "manifest.json").write_text(json.dumps(fields))
    try:
        outcome = Bundle.open(folder).manifest.format_version
    except MMExportError as error:
        outcome = str(error)
    assert outcome == 1 or "damaged" in outcome or "upgrade mmexport" in outcome


WORDS = {"role", "user", "content", "type", "text", "image", "video", "audio", "image_url", "url"}
WORDS |= {"input_audio", "data", "base64", "fps", "data:;base64,AAAA", "sampling_rate", "path"}


@seeded
@given(part=json_with(WORDS), depth=st.integers(0, 2))
def test_any_json_as_messages_gives_turns_or_a_message(part, depth):
    messages = [part, [part], [{"role": "user", "content": [part]}]][depth]
    with suppress(MMExportError):
        assert len(read_messages(messages, INLINE)) == len(messages)


NAMES = {*Settings.__annotations__, "max_tokens", "response_format", "top_logprobs", "n", "type"}
NAMES |= {"stop_token_ids", "guided_json"}


@seeded
@given(fields=st.dictionaries(st.sampled_from(sorted(NAMES)), json_with(NAMES), max_size=2))
def test_any_json_as_settings_gives_settings_or_a_message(bundle, fields):
    with suppress(MMExportError):
        assert isinstance(
            params_from_json(fields, bundle("idefics3").manifest.sampling), SamplingParams
        )


def test_settings_as_vllms_clients_send_them(bundle):
    defaults = bundle("idefics3").manifest.sampling
    fields = {"min_tokens": "0", "min_p": "0.0", "top_p": 0, "stop_token_ids": [7]}
    settings = params_from_json(fields, defaults)
    assert (settings.top_k, settings.end_token_ids) == (1, (*defaults.end_token_ids, 7))


@seeded
@given(st.lists(st.tuples(st.integers(0, 3), st.tuples(*[st.integers(1, 4)] * 3)), max_size=4))
def test_grid_positions_equal_a_plain_loop(items):
    is_media, expected = [], []
    for texts, grid in [*items, (1, (0, 0, 0))]:
        for shape in [*[None] * texts, grid]:
            start = max(map(max, expected), default=-1) + 1
            cells = list(np.ndindex(shape or (1, 1, 1)))
            expected += [[start + n for n in cell] for cell in cells]
            is_media += [shape is not None] * len(cells)
    positions = position_ids("grid", np.array(is_media), [Span(grid) for _, grid in items])
    assert positions.T.tolist() == expected

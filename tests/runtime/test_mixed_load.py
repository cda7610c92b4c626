"""Many unlike requests at once: none gets a wrong answer, and none leaves anything held."""

import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product

import pytest

from mmexport import Pipeline
from mmexport.runtime.errors import CancelledError
from mmexport.runtime.executor.request import Request
from mmexport.runtime.inputs.messages import read_messages
from mmexport.runtime.result import finish
from mmexport.runtime.runners.decoder import Snapshot
from mmexport.runtime.sampling.params import resolve_params
from tests.helpers.adapters import KINDS, adaptable, adapters_of, pefts_answer
from tests.helpers.servers import wait_until
from tests.helpers.support import CAT, ROCKET, ask, photo
from tests.helpers.tools import NAMED, TOOLS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

QUESTIONS = [ask("Say."), *(ask("What is it?", photo(each, (84, 56))) for each in (CAT, ROCKET))]
SHORT = {"max_new_tokens": 6, "ignore_eos": True}
SETTINGS = {
    "greedy": SHORT,
    "beams": SHORT | {"num_beams": 3},
    "answers": SHORT | {"n": 3, "temperature": 1, "seed": 1},
    "tools": {"tools": TOOLS, "tool_choice": NAMED, "max_new_tokens": 24},
}


def test_a_thousand_mixed_requests(once, checkpoint):
    base = checkpoint("qwen2_vl")
    folder, folders = adaptable(once, base, "qwen2_vl").folder, adapters_of(once, base, "qwen2_vl")
    alone = Pipeline(folder, adapters=folders, prefix_cache=0, tower_cache=0, draft_tokens=0)
    busy = Pipeline(folder, adapters=folders, prefix_cache="2MB")  # which must evict
    model = busy._executor

    def answers(pipeline, adapter, question, kind):
        result = pipeline.generate(QUESTIONS[question], adapter=adapter, **SETTINGS[kind])
        return [each.token_ids for each in result.answers]

    def reference(adapter, question, kind):
        if kind not in ("greedy", "beams"):
            return answers(alone, adapter, question, kind)
        beams = SETTINGS[kind].get("num_beams", 1)
        return [
            pefts_answer(base, folders.get(adapter), QUESTIONS[question], 6, num_beams=beams)[0]
        ]

    def run(case, cancels):
        if not cancels:
            return answers(busy, *case) == expected[case]
        adapter, question, kind = case
        fields = SETTINGS[kind] | {"adapter": adapter, "max_new_tokens": 300}
        settings, ticket = (
            resolve_params(model.manifest.sampling, fields),
            model.admission.unadmitted(),
        )
        answer = model.answer(read_messages(QUESTIONS[question]), settings, ticket=ticket)
        threading.Timer(cancels, ticket.close).start()
        with suppress(CancelledError):
            finish(answer)
        return True

    cases, chance = [*product([None, *KINDS], range(3), SETTINGS)], random.Random(0)
    expected = {case: reference(*case) for case in cases}
    drawn = chance.choices(cases, k=1000)
    delays = [chance.uniform(0, 0.2) * (chance.random() < 0.2) for _ in drawn]
    with ThreadPoolExecutor(12) as pool:
        outcomes = list(pool.map(run, drawn, delays))
    assert [case for case, is_right in zip(drawn, outcomes, strict=True) if not is_right] == []
    wait_until(lambda: not model.scheduler.has_work and not len(model.admission), 10)
    assert (model.decoder._slots, model.scheduler._waiting) == ([], {})
    assert not any(model.scheduler._prefixes._holds.values())
    gc.collect()
    kinds = (type(each) for each in gc.get_objects())
    assert not [kind for kind in kinds if issubclass(kind, Request | Snapshot)]

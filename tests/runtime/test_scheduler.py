"""The scheduler, stepped by hand, with random arrivals and cancellations."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmexport.runtime.backends.selection import place
from mmexport.runtime.enums import Target
from mmexport.runtime.errors import CancelledError
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.executor.prefix_cache import BLOCK_TOKENS, PrefixCache, block_keys
from mmexport.runtime.executor.scheduler import Scheduler
from mmexport.runtime.inputs.messages import read_messages
from mmexport.runtime.result import finish
from mmexport.runtime.sampling.params import resolve_params
from tests.helpers import families
from tests.helpers.support import CAT, ROCKET, ask, photo, say

CHUNK, SLOTS, LONGEST = 13, 3, 20
CHAT = ask("Describe the picture.", photo(CAT, (90, 60)))
QUESTIONS = [
    ask("Say."),
    ask("~" * 70),
    ask("~" * 50 + "What differs?"),
    CHAT,
    [*CHAT, say("A cat."), *ask("Why?")],
    ask("Describe the picture.", photo(ROCKET, (90, 60))),
]
arrivals = st.fixed_dictionaries(
    {
        "question": st.integers(0, len(QUESTIONS) - 1),
        "tokens": st.integers(1, LONGEST),
        "comes": st.integers(0, 30),
        "prepares": st.integers(0, 12),
        "leaves": st.none() | st.integers(0, 25),
    }
)


def with_short_chunks(built):
    model = Executor(built, place(built.manifest, Target.CPU, Target.CPU, [0]))
    for component in model.manifest.decoders:
        profile = component.profiles["prefill"]
        profile["sequence"] = profile["sequence"].model_copy(update={"max": CHUNK})
    return model


def request_for(model, messages, tokens):
    chosen = {
        "max_new_tokens": tokens,
        "ignore_eos": True,
        "temperature": 0,
        "repetition_penalty": 1,
    }
    request = model.request(
        read_messages(messages), resolve_params(model.manifest.sampling, chosen)
    )
    request.block_keys = block_keys(request.prompt)
    return request


def make_ready(model, request, reused=0):
    """As the intake does, it leaves out the media if the scheduler has promised its rows."""
    is_needed = (request.prompt.merge_index[reused:] >= 0).any()
    request.set_ready(model.tower.encode(request.prompt.media) if is_needed else None, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2_vl", "cogvlm2"])
def test_whatever_comes_and_goes_every_answer_is_the_sources(bundle, checkpoint, family):
    model = with_short_chunks(bundle(family))

    @cache
    def expected(question):
        return families.expected(family, checkpoint, QUESTIONS[question], LONGEST).token_ids

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(st.lists(arrivals, min_size=1, max_size=9), st.sampled_from([0, 2, 5, 99]))
    def check(plans, blocks):
        prefixes = PrefixCache(
            model.decoder.cache, blocks * BLOCK_TOKENS * model.decoder.cache.row_bytes
        )
        scheduler, ended, reused, now = Scheduler(model.decoder, prefixes, SLOTS), [], {}, 0
        requests = [
            request_for(model, QUESTIONS[each["question"]], each["tokens"]) for each in plans
        ]
        while now < 60 or scheduler.has_work:
            for request, plan in zip(requests, plans, strict=True):
                if (age := now - plan["comes"]) == 0:
                    request.group.on_end = lambda request=request: ended.append(request)
                    reused[request] = scheduler.add(request)
                if age == plan["prepares"]:
                    make_ready(model, request, reused[request])
                request.group.is_cancelled |= age == plan["leaves"]
            running = {
                each: len(each.token_ids) for each in requests if each.token_ids and not each.done
            }
            scheduler.step()
            assert all(len(each.token_ids) == count + 1 for each, count in running.items())
            assert all(each in ended for each in requests if each.done)
            assert scheduler.slots_in_use <= SLOTS
            now += 1
        assert sorted(ended, key=requests.index) == requests
        for request, plan in zip(requests, plans, strict=True):
            tokens = expected(plan["question"])[: plan["tokens"]]
            assert request.token_ids == tokens[: len(request.token_ids)]
            if request.token_ids == tokens:
                assert finish(request.group.stream()).cached_tokens <= blocks * BLOCK_TOKENS
            else:
                assert request.group.is_cancelled
                with pytest.raises(CancelledError):
                    finish(request.group.stream())

    check()


def test_a_stream_gets_a_token_after_each_chunk_of_a_long_prefill(bundle):
    model = with_short_chunks(bundle("qwen2_vl"))
    scheduler = model.scheduler
    stream, long = request_for(model, ask("Say."), 200), request_for(model, ask("~" * 400), 1)
    for request in (stream, long):
        scheduler.add(request)
        make_ready(model, request)
    while not long.done:
        scheduler.step()
    assert len(stream.token_ids) > 400 // CHUNK

"""One request's generation state. The loop advances it, and its caller reads the output."""

import time
from collections.abc import Callable
from copy import copy
from dataclasses import astuple, dataclass, replace
from queue import SimpleQueue

from mmexport.runtime.backends.base import Tensor
from mmexport.runtime.errors import CancelledError, as_fault
from mmexport.runtime.inputs.prompt import Prompt
from mmexport.runtime.inputs.tools import CallFormat
from mmexport.runtime.result import Answer, CallDelta, Delta, FinishReason, Logprob, Result
from mmexport.runtime.runners.decoder import Snapshot
from mmexport.runtime.runners.prediction import Prediction
from mmexport.runtime.sampling.detokenizer import Detokenizer
from mmexport.runtime.sampling.drafts import Drafts, DraftToken
from mmexport.runtime.sampling.params import SamplingParams
from mmexport.runtime.sampling.preamble import Preamble
from mmexport.runtime.sampling.sampler import Sampler
from mmexport.runtime.sampling.tool_calls import CallReader
from mmexport.runtime.sampling.vocabulary import Vocabulary


@dataclass(frozen=True)
class Question:
    """What all answers to one prompt start from."""

    prompt: Prompt
    settings: SamplingParams
    vocabulary: Vocabulary
    room: int  # in the context
    started: float
    begun: str  # the start of the answer that the caller wrote
    preamble: Preamble
    call_format: CallFormat | None  # if tools may be called


class Group:
    """The answers to one prompt, as their caller sees them. They fail or are cancelled together."""

    def __init__(self, count: int) -> None:
        self.results: list[Result | None] = [None] * count
        self.error: Exception | None = None
        self.is_cancelled = False
        self.on_end: Callable[[], None] = lambda: None
        self.scheduled = 1  # requests that the scheduler has yet to end
        self.unread: SimpleQueue[Delta | None] = SimpleQueue()

    def stream(self) -> Answer:
        while delta := self.unread.get():
            yield delta
        first, *others = self.results
        if first is None or None in others:
            raise self.error or CancelledError()
        return replace(first, others=list(filter(None, others)))


class Request:
    """One answer. The first of a group is prefilled, and its `followers` start from that."""

    is_slot_its_answer = True  # whether its KV cache can serve a prompt that includes the answer

    def __init__(self, question: Question, group: Group, choice: int = 0) -> None:
        self.prompt, self.settings = prompt, settings = question.prompt, question.settings
        self.group, self._choice, form = group, choice, question.call_format
        self.followers: list[Request] = []
        self.snapshot: Snapshot | None = None  # of the prefill that it follows
        self.block_keys: list[bytes] = []
        self.token_ids: list[int] = []
        self.cached_tokens = self.drafted_tokens = self.accepted_tokens = 0
        self.is_ready = self.is_spare = False
        self._vocabulary = vocabulary = question.vocabulary
        self.budget = min(settings.max_new_tokens, question.room)
        self._sampler = Sampler(settings, vocabulary, question.begun, form, choice)
        self.drafts = Drafts(prompt, self.budget)
        self._calls = CallReader(form, settings.tools) if form else None
        tags = "".join(astuple(form)) if form else ""
        kept = {n for token, n in vocabulary.controls.items() if token in tags} if tags else ()
        skip, preamble = settings.skip_special_tokens, copy(question.preamble)
        self._text = Detokenizer(vocabulary.tokenizer, settings.stop, skip, preamble, kept)
        self._deltas: list[Delta] = []
        self.result: Result | None = None
        self._rows: Tensor | None = None
        self._started = self.first_token_at = question.started
        self._preprocess_seconds = time.perf_counter() - question.started

    @property
    def done(self) -> bool:
        is_stopped = self.group.error is not None or self.group.is_cancelled
        return self.result is not None or self.is_spare or is_stopped

    @property
    def slots(self) -> int:
        """How many must be free for it to start."""
        return 1

    @property
    def penalty(self) -> float:
        """The repetition penalty that the graph applies."""
        return self.settings.repetition_penalty

    def take_followers(self, count: int) -> list["Request"]:
        """Hands over some of the group's other requests, each of which must then be ended."""
        followers, self.followers = self.followers[:count], self.followers[count:]
        self.group.scheduled += len(followers)
        for each in followers:
            each.set_ready(None, self._tower_seconds, self._tower_seconds)
            each._preprocess_seconds = self._preprocess_seconds
            each.start(len(self.prompt))
        return followers

    def set_ready(self, rows: Tensor | None, seconds: float, tower_seconds: float) -> None:
        """Takes the media embeddings. `seconds` is the encoding time, `tower_seconds` included."""
        self._rows, self._tower_seconds = rows, tower_seconds
        self._preprocess_seconds += seconds - tower_seconds
        self._ready_at, self.is_ready = time.perf_counter(), True

    def start(self, cached_tokens: int) -> Tensor | None:
        """Marks the start of prefill, and gives up the media embeddings, which only it needs."""
        self.cached_tokens = cached_tokens
        self._queue_seconds = time.perf_counter() - self._ready_at
        rows, self._rows = self._rows, None
        return rows

    def propose(self, most: int) -> list[DraftToken]:
        """Up to `most` draft tokens, which leave room in the answer for the one after them."""
        grammar = None if self._text.preamble.is_reasoning else self._sampler.grammar
        return self.drafts.propose(min(most, self.budget - len(self.token_ids) - 1), grammar)

    def advance(self, prediction: Prediction, drafted: int | None = None) -> None:
        """Choose the next token. A draft never sways the choice: it is accepted if it is that."""
        token_id, logprob = self._sampler(prediction, self._text.preamble.is_reasoning), None
        self.drafts.add(token_id)
        self.accepted_tokens += token_id == drafted
        if self.settings.logprobs is not None:
            logprob = self._vocabulary.logprob(prediction, token_id, self.settings.logprobs)
        self.append(token_id, logprob)

    def is_end(self, token_id: int) -> bool:
        return token_id in self.settings.end_token_ids and not self.settings.ignore_eos

    def append(
        self, token_id: int, logprob: Logprob | None = None, score: float | None = None
    ) -> None:
        """Add a token to the answer, and pass on its text. `score` is a beam's."""
        now, calls = time.perf_counter(), tuple[CallDelta, ...]()
        if self.first_token_at == self._started:
            self.first_token_at = now
        self.token_ids.append(token_id)
        text = "" if (ended := self.is_end(token_id)) else self._text.push(token_id)
        ended = ended or self._sampler.is_complete
        if is_last := ended or self._text.stopped or len(self.token_ids) == self.budget:
            text += self._text.finish()
        if self._calls:
            text, calls = self._calls.push(text, is_last)
            if self._calls.finished and self.settings.calls_once:
                ended = is_last = True
        reasoning = self._text.new_reasoning()
        self._deltas.append(Delta(text, logprob, len(self.prompt), reasoning, calls, self._choice))
        if is_last:
            reason: FinishReason = "stop" if ended or self._text.stopped else "length"
            self.group.results[self._choice] = self.result = self._summary(reason, now, score)
        self.group.unread.put(self._deltas[-1])

    def fail(self, error: BaseException) -> None:
        self.group.error = self.group.error or as_fault(error)

    def end(self) -> None:
        """With the group's last, ends its turn and stream. Release the slot and blocks first."""
        self._rows = self.snapshot = None
        self.group.scheduled -= 1
        if not self.group.scheduled:
            self.group.on_end()
            self.group.unread.put(None)

    def _summary(self, reason: FinishReason, now: float, score: float | None) -> Result:
        decoded, media = len(self.token_ids) - 1, self.prompt.media
        calls = self._calls.calls if self._calls else []
        return Result(
            text="".join(delta.text for delta in self._deltas),
            reasoning="".join(delta.reasoning for delta in self._deltas),
            language=self._text.preamble.language,
            token_ids=self.token_ids,
            finish_reason="tool_calls" if calls and reason == "stop" else reason,
            tool_calls=calls,
            beam_score=score,
            reasoning_tokens=max(
                (n for n, d in enumerate(self._deltas, 1) if d.reasoning), default=0
            ),
            prompt_tokens=len(self.prompt),
            first_token_seconds=self.first_token_at - self._started,
            decode_tokens_per_second=decoded / (now - self.first_token_at) if decoded else 0.0,
            image_sizes=[item.resized_size for item in media if item.kind == "image"],
            video_sizes=[
                (*item.resized_size, item.frames) for item in media if item.kind == "video"
            ],
            logprobs=[delta.logprob for delta in self._deltas if delta.logprob],
            cached_tokens=self.cached_tokens,
            drafted_tokens=self.drafted_tokens,
            accepted_tokens=self.accepted_tokens,
            preprocess_seconds=self._preprocess_seconds,
            tower_seconds=self._tower_seconds,
            queue_seconds=self._queue_seconds,
        )

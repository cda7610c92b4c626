"""One request's generation state. The loop advances it, and its caller reads the output."""

import time
from collections.abc import Callable
from dataclasses import replace
from queue import SimpleQueue

from mmexport.runtime.backends.base import Tensor
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.errors import CancelledError, MMExportError, as_fault
from mmexport.runtime.inputs.languages import known_language
from mmexport.runtime.inputs.prompt import (
    Conversation,
    Prompt,
    PromptBuilder,
    RawPrompt,
    begun_answer,
)
from mmexport.runtime.inputs.rendering import RenderOptions
from mmexport.runtime.result import Answer, Delta, FinishReason, Logprob, Result
from mmexport.runtime.runners.prediction import Prediction
from mmexport.runtime.sampling.detokenizer import Detokenizer
from mmexport.runtime.sampling.drafts import Drafts, DraftToken
from mmexport.runtime.sampling.params import SamplingParams
from mmexport.runtime.sampling.preamble import Preamble, preamble_of
from mmexport.runtime.sampling.sampler import Sampler
from mmexport.runtime.sampling.vocabulary import Vocabulary

_THINKING_SWITCH = "enable_thinking"  # as templates name it


class Request:
    def __init__(
        self,
        prompt: Prompt,
        settings: SamplingParams,
        vocabulary: Vocabulary,
        room: int,
        started: float,
        begun: str = "",
        preamble: Preamble | None = None,
    ) -> None:
        self.prompt, self.settings = prompt, settings
        self.block_keys: list[bytes] = []
        self.token_ids: list[int] = []
        self.cached_tokens = self.drafted_tokens = self.accepted_tokens = 0
        self.is_ready = self.is_cancelled = False
        self.error: Exception | None = None
        self.on_end: Callable[[], None] = lambda: None
        self._vocabulary = vocabulary
        self._budget = min(settings.max_new_tokens, room)
        self._sampler = Sampler(settings, vocabulary, begun)
        self.drafts = Drafts(prompt, self._budget)
        skip = settings.skip_special_tokens
        self._text = Detokenizer(vocabulary.tokenizer, settings.stop, skip, preamble)
        self._deltas: list[Delta] = []
        self._logprobs: list[Logprob] = []
        self._unread: SimpleQueue[Delta | None] = SimpleQueue()
        self.result: Result | None = None
        self._rows: Tensor | None = None
        self._started = self.first_token_at = started
        self._preprocess_seconds = time.perf_counter() - started

    @property
    def done(self) -> bool:
        return self.result is not None or self.error is not None or self.is_cancelled

    def stream(self) -> Answer:
        while delta := self._unread.get():
            yield delta
        if self.result is None:
            raise self.error or CancelledError()
        return self.result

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
        return self.drafts.propose(min(most, self._budget - len(self.token_ids) - 1), grammar)

    def advance(self, prediction: Prediction, drafted: int | None = None) -> None:
        """Choose the next token. A draft never sways the choice: it is accepted if it is that."""
        token_id, logprob = self._sampler(prediction, self._text.preamble.is_reasoning), None
        now = time.perf_counter()
        if not self.token_ids:
            self.first_token_at = now
        self.token_ids.append(token_id)
        self.drafts.add(token_id)
        self.accepted_tokens += token_id == drafted
        if self.settings.logprobs is not None:
            logprob = self._vocabulary.logprob(prediction, token_id, self.settings.logprobs)
            self._logprobs.append(logprob)
        ended = token_id in self.settings.end_token_ids and not self.settings.ignore_eos
        text = "" if ended else self._text.push(token_id)
        ended = ended or self._sampler.is_complete
        if is_last := ended or self._text.stopped or len(self.token_ids) == self._budget:
            text += self._text.finish()
        self._deltas.append(Delta(text, logprob, len(self.prompt), self._text.new_reasoning()))
        if is_last:
            self.result = self._summary("stop" if ended or self._text.stopped else "length", now)
        self._unread.put(self._deltas[-1])

    def fail(self, error: BaseException) -> None:
        self.error = self.error or as_fault(error)

    def end(self) -> None:
        """Ends the request's turn and stream. Release its slot and cache blocks first."""
        self._rows = None
        self.on_end()
        self._unread.put(None)

    def _summary(self, reason: FinishReason, now: float) -> Result:
        decoded, media = len(self.token_ids) - 1, self.prompt.media
        return Result(
            text="".join(delta.text for delta in self._deltas),
            reasoning="".join(delta.reasoning for delta in self._deltas),
            language=self._text.preamble.language,
            token_ids=self.token_ids,
            finish_reason=reason,
            prompt_tokens=len(self.prompt),
            first_token_seconds=self.first_token_at - self._started,
            decode_tokens_per_second=decoded / (now - self.first_token_at) if decoded else 0.0,
            image_sizes=[item.resized_size for item in media if item.kind == "image"],
            video_sizes=[
                (*item.resized_size, item.frames) for item in media if item.kind == "video"
            ],
            logprobs=self._logprobs,
            cached_tokens=self.cached_tokens,
            drafted_tokens=self.drafted_tokens,
            accepted_tokens=self.accepted_tokens,
            preprocess_seconds=self._preprocess_seconds,
            tower_seconds=self._tower_seconds,
            queue_seconds=self._queue_seconds,
        )


def new_request(
    manifest: Manifest,
    builder: PromptBuilder,
    vocabulary: Vocabulary,
    conversation: Conversation,
    settings: SamplingParams,
    template: str | None,
) -> Request:
    """Builds and checks a request's prompt, and starts the request's clock."""
    started, is_raw = time.perf_counter(), isinstance(conversation, RawPrompt)
    options, effort = settings.render_options(conversation), settings.reasoning_effort
    begun = begun_answer(conversation, options)
    if settings.language not in (None, "auto"):
        options = _with_language(options, manifest, str(settings.language), is_raw)
    elif manifest.language_tag and begun and not isinstance(conversation, RawPrompt):
        # A speech model's template may leave the assistant's messages out.
        conversation = conversation[:-1]
        options = RenderOptions(options.variables, answer_start=begun)
    has_switch = not is_raw and any(
        _THINKING_SWITCH in t for t in manifest.prompt.templates.values()
    )
    if effort and has_switch:
        switch = {_THINKING_SWITCH: effort != "none"}
        options = replace(options, variables={**switch, **options.variables})
    prompt = builder(conversation, template, options)
    preamble = Preamble()
    if not is_raw and (manifest.language_tag or manifest.prompt.reasoning):
        preamble = preamble_of(manifest, vocabulary.last_turn(prompt.token_ids.tolist()), begun)
    if effort and not has_switch and preamble.is_reasoning == (effort == "none"):
        part = "a raw prompt" if is_raw else "this model's template"
        raise MMExportError(
            f"reasoning_effort is {effort!r}, and {part} has no switch for reasoning: leave it out"
        )
    room, answer = manifest.limits.max_context - len(prompt), preamble.answer_in(begun)
    return Request(prompt, settings, vocabulary, room, started, answer, preamble)


def _with_language(
    options: RenderOptions, manifest: Manifest, language: str, is_raw: bool
) -> RenderOptions:
    if (tag := manifest.language_tag) is None:
        raise MMExportError("this model cannot be told the language: leave it out")
    if is_raw or not options.add_generation_prompt:
        raise MMExportError("language needs messages whose answer has not begun")
    return replace(
        options, answer_start=tag.opening + known_language(language, tag.names) + tag.closing
    )

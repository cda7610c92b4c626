"""One answer in the making."""

import time
from collections import deque

from tokenizers import Tokenizer

from mmexport.runtime.decoder import Prediction
from mmexport.runtime.manifest import Sampling
from mmexport.runtime.prompt import Prompt
from mmexport.runtime.result import FinishReason, Result
from mmexport.runtime.sampling import Sampler
from mmexport.runtime.text_stream import TextStream


class Request:
    def __init__(
        self, prompt: Prompt, sampling: Sampling, tokenizer: Tokenizer, room: int, started: float
    ) -> None:
        self.prompt = prompt
        self.sampling = sampling
        self.token_ids: list[int] = []
        self.unread: deque[str] = deque()
        self.result: Result | None = None
        self.error: BaseException | None = None
        self.cancelled = False
        self._budget = min(sampling.max_new_tokens, room)
        self._sampler = Sampler(sampling)
        self._stream = TextStream(tokenizer, sampling.stop)
        self._pieces: list[str] = []
        self._started = self.first_token_at = started

    @property
    def done(self) -> bool:
        return self.result is not None or self.error is not None or self.cancelled

    def advance(self, prediction: Prediction) -> None:
        token_id = self._sampler(prediction)
        now = time.perf_counter()
        if not self.token_ids:
            self.first_token_at = now
        self.token_ids.append(token_id)
        ended = token_id in self.sampling.end_token_ids
        if not ended:
            self._emit(self._stream.push(token_id))
        if ended or self._stream.stopped or len(self.token_ids) == self._budget:
            self._emit(self._stream.finish())
            self._finish("stop" if ended or self._stream.stopped else "length", now)

    def _emit(self, text: str) -> None:
        if text:
            self._pieces.append(text)
            self.unread.append(text)

    def _finish(self, reason: FinishReason, now: float) -> None:
        decoded, media = len(self.token_ids) - 1, self.prompt.media
        self.result = Result(
            text="".join(self._pieces),
            token_ids=self.token_ids,
            finish_reason=reason,
            prompt_tokens=len(self.prompt),
            first_token_seconds=self.first_token_at - self._started,
            decode_tokens_per_second=decoded / (now - self.first_token_at) if decoded else 0.0,
            image_sizes=[item.resized_size for item in media if item.kind == "image"],
            video_sizes=[
                (*item.resized_size, item.frames) for item in media if item.kind == "video"
            ],
        )

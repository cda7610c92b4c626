"""Turns tokens into text as they arrive, in whole characters and cut at stop strings."""

from collections.abc import Collection, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from mmexport.runtime.sampling.preamble import Preamble


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str],
        skip: bool = True,
        preamble: Preamble | None = None,
        kept: Collection[int] = (),
    ) -> None:
        """`skip` leaves out control tokens but those `kept`. Stop strings follow the preamble."""
        self._kept = kept
        self.preamble, self._reasoning = preamble or Preamble(), ""
        self._tokenizer, self._skip = tokenizer, skip
        self._stop = stop
        self._decoder = DecodeStream(skip_special_tokens=skip)
        self._token_ids: list[int] = []
        self._decoded_length = 0
        self._held = ""  # decoded, but may turn out to begin a stop string
        self.stopped = False

    def push(self, token_id: int) -> str:
        """Adds a token, and returns the new text that cannot be part of a stop string."""
        for each in self._spelled(token_id):
            self._token_ids.append(each)
            if not self.stopped:
                self._take(self._decoder.step(self._tokenizer, each) or "")
        certain = next(
            start
            for start in range(len(self._held) + 1)
            if start == len(self._held) or self._may_stop_at(start)
        )
        text, self._held = self._held[:certain], self._held[certain:]
        return text

    def finish(self) -> str:
        """Returns the text held back, so that the pieces join to the decoding of all tokens."""
        if not self.stopped:
            whole = self._tokenizer.decode(self._token_ids, self._skip)
            self._take(whole[self._decoded_length :], is_last=True)
        text, self._held = self._held, ""
        return text

    def new_reasoning(self) -> str:
        text, self._reasoning = self._reasoning, ""
        return text

    def _spelled(self, token_id: int) -> list[int]:
        """The token, or ordinary ones for one that the decoder would skip, or misread its é."""
        tokenizer, text = self._tokenizer, self._tokenizer.id_to_token(token_id) or ""
        is_added = tokenizer.model.id_to_token(token_id) is None
        is_right = not is_added or tokenizer.decode([token_id], self._skip) in (text, "")
        if is_right and token_id not in self._kept:
            return [token_id]
        pieces = tokenizer.pre_tokenizer.pre_tokenize_str(text) if tokenizer.pre_tokenizer else []
        spelled = [token.id for piece, _ in pieces for token in tokenizer.model.tokenize(piece)]
        return spelled or [token_id]

    def _take(self, text: str, is_last: bool = False) -> None:
        self._decoded_length += len(text)
        reasoning, text = self.preamble.push(text, is_last)
        self._reasoning += reasoning
        self._held += text
        found = [index for stop in self._stop if (index := self._held.find(stop)) >= 0]
        if found:
            self._held = self._held[: min(found)]
            self.stopped = True

    def _may_stop_at(self, start: int) -> bool:
        return any(stop.startswith(self._held[start:]) for stop in self._stop)

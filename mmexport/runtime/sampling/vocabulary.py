"""Tokens' bytes and log probabilities, and which tokens a JSON schema allows next."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from mmexport.runtime.errors import MMExportError
from mmexport.runtime.result import Logprob
from mmexport.runtime.runners.decoder import Prediction
from mmexport.runtime.utils import Array

MOST_LEVELS = 1000  # llguidance compiles by recursion, and a few thousand overflow its stack
_OPENAI_WRAPPER = {"name", "description", "strict", "schema"}


class SchemaError(MMExportError):
    """An unusable JSON schema. It is the request's fault, even if found only while decoding."""

    @classmethod
    def because(cls, reason: object) -> "SchemaError":
        return cls(f"the JSON schema cannot be used: {reason!s:.300}")


class Grammar:
    """Tracks which tokens a JSON schema allows as one answer is generated."""

    def __init__(self, tokens: LLTokenizer, schema: Mapping[str, Any], size: int) -> None:
        if isinstance(schema.get("schema"), Mapping) and schema.keys() <= _OPENAI_WRAPPER:
            schema = schema["schema"]  # OpenAI's wrapper, read as a schema, would allow anything
        try:
            text = json.dumps(schema)
            _check_levels(schema)
            grammar = LLMatcher.grammar_from_json_schema(
                text,
                # Given a choice of white space, a model may write nothing else.
                {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
            )
        except (ValueError, TypeError, RecursionError) as error:
            raise SchemaError.because(error) from error
        self._matcher, self._size = LLMatcher(tokens, grammar, log_level=0), size
        self._check()

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def allowed(self) -> Array:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(bool)

    def accept(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise SchemaError.because(self._matcher.get_error().partition("\n")[0])


def _check_levels(schema: Mapping[str, Any]) -> None:
    """Refuses a schema whose `$ref`s could nest too deeply for llguidance.

    A path passes each reference at most once, so the sum of their deepest uses bounds the depth.
    """
    deepest: dict[str | None, int] = {}
    for depth, reference in _objects(schema, 1):
        deepest[reference] = max(deepest.get(reference, 0), depth)
    if sum(deepest.values()) > MOST_LEVELS:
        raise ValueError(f"its $refs could nest it over {MOST_LEVELS} deep: use fewer definitions")


def _objects(value: object, depth: int) -> Iterator[tuple[int, str | None]]:
    if isinstance(value, Mapping):
        reference = value.get("$ref")
        yield depth, reference if isinstance(reference, str) else None
        for each in value.values():
            yield from _objects(each, depth + 1)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _objects(each, depth)


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int, end_token_ids: Sequence[int]) -> None:
        """`size` is the number of logits."""
        self.tokenizer, self.size = tokenizer, size
        self._ends = [each for each in end_token_ids if each < size]

    @cached_property
    def tokens(self) -> LLTokenizer:
        """llguidance's form of the tokenizer, which takes up to a second to build."""
        size = max(self.size, self.tokenizer.get_vocab_size())
        return LLTokenizer(self.tokenizer.to_str(), size, self._ends or None)

    def grammar(self, schema: Mapping[str, Any]) -> Grammar:
        return Grammar(self.tokens, schema, self.size)

    def bytes_of(self, token_id: int) -> bytes:
        """A token's bytes, which may be only part of a UTF-8 character."""
        if self.tokens.is_special_token(token_id):
            return str(self.tokenizer.id_to_token(token_id) or "").encode()
        return self.tokens.decode_bytes([token_id])

    def logprob(self, prediction: Prediction, token_id: int, alternatives: int) -> Logprob:
        ids, logits = prediction.top_ids.tolist(), prediction.top_logits.tolist()

        def entry(token_id: int, logit: float, rank: int, top: Sequence[Logprob] = ()) -> Logprob:
            text = self.bytes_of(token_id).decode(errors="replace")
            return Logprob(token_id, text, min(logit - prediction.log_sum_exp, 0), rank, [*top])

        top = [entry(ids[n], logits[n], n + 1) for n in range(min(alternatives, len(ids)))]
        if token_id in ids:
            return entry(token_id, logits[rank := ids.index(token_id)], rank + 1, top)
        whole = prediction.logits()
        return entry(
            token_id, float(whole[token_id]), int((whole > whole[token_id]).sum()) + 1, top
        )

"""Tokens' bytes and log probabilities, and which tokens a JSON schema allows next."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from mmexport.runtime.errors import MMExportError
from mmexport.runtime.inputs.chat_template import broken, pattern_of
from mmexport.runtime.result import Logprob
from mmexport.runtime.runners.prediction import Prediction
from mmexport.runtime.sampling.schema import SchemaError, unwrapped
from mmexport.runtime.utils import Array

_JSON_START = re.compile(r'[{[]|^"')
# A string, which may be unfinished, or punctuation with the white space around it.
_STRING_OR_PUNCTUATION = re.compile(r'"(?:[^"\\]|\\.?)*"?|(?:(?<!\s)\s+)?([][{},:])(\s*)')


class Grammar:
    """Tracks which tokens a JSON schema allows as one answer is generated."""

    def __init__(
        self, tokens: LLTokenizer, schema: Mapping[str, Any], size: int, begun: str = ""
    ) -> None:
        """`begun` is the start of the answer that the caller wrote."""
        try:
            grammar = LLMatcher.grammar_from_json_schema(
                json.dumps(unwrapped(schema)),
                # Given a choice of white space, a model may write nothing else.
                {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
            )
        except (ValueError, TypeError, RecursionError) as error:
            raise SchemaError.because(error) from error
        self._matcher, self._size = LLMatcher(tokens, grammar, log_level=0), size
        self._check()
        start = _json_in(begun)
        if start and not self._matcher.consume_tokens(tokens.tokenize_str(start)):
            raise MMExportError(
                f"the last message's {start!r:.80} does not fit the JSON schema: begin with the "
                "schema's first properties, in order, or set continue_final_message to false"
            )

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def allowed(self) -> Array:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(bool)

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        return self._matcher.compute_ff_tokens()

    def count_allowed(self, token_ids: list[int]) -> int:
        """How many of these tokens may come next, one after another."""
        return self._matcher.validate_tokens(token_ids) if token_ids else 0

    def accept(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise SchemaError.because(self._matcher.get_error().partition("\n")[0])


def _json_in(begun: str) -> str:
    """The JSON that an answer has begun, perhaps after other text, spaced as a grammar has it."""

    def spaced(found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0]
        has_space = found[1] in ",:" and (found[2] or found.end() < len(found.string))
        return f"{found[1]} " if has_space else found[1]

    start = _JSON_START.search(begun)
    return _STRING_OR_PUNCTUATION.sub(spaced, begun[start.start() :]) if start else ""


class _ForGrammars:
    """A tokenizer as llguidance takes it, in which only the control tokens are special.

    Left to itself, llguidance bars every added token in angle brackets from a JSON string.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, ends: list[int]) -> None:
        read = LLTokenizer(tokenizer.to_str(), size, ends or None, slices=[])
        self.eos_token_id = read.eos_token
        self.tokens = [read.decode_bytes([token_id]) for token_id in range(size)]
        added = tokenizer.get_added_tokens_decoder()
        for token_id, token in added.items():
            self.tokens[token_id] = token.content.encode()
        controls = {token_id: each.content for token_id, each in added.items() if each.special}
        # These include the rows of a padded head, which no token names.
        unusable = [n for n in range(size) if n not in added and read.is_special_token(n)]
        self.special_token_ids = [*controls, *unusable]
        self._tokenizer, self._control = tokenizer, pattern_of(controls.values())

    def __call__(self, text: str) -> list[int]:
        text = self._control.sub(broken, text)
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int, end_token_ids: Sequence[int]) -> None:
        """`size` is the number of logits."""
        self.tokenizer, self.size = tokenizer, size
        self._ends = [each for each in end_token_ids if each < size]

    @cached_property
    def tokens(self) -> LLTokenizer:
        """llguidance's form of the tokenizer, which takes a second or two to build."""
        size = max(self.size, self.tokenizer.get_vocab_size())
        wrapped = TokenizerWrapper(_ForGrammars(self.tokenizer, size, self._ends))
        return LLTokenizer(wrapped, size, self._ends or None)

    def last_turn(self, token_ids: Sequence[int]) -> str:
        """The text after the last control token."""
        own = takewhile(lambda each: each not in self._control_ids, reversed(token_ids))
        return str(self.tokenizer.decode([*own][::-1]))

    @cached_property
    def _control_ids(self) -> set[int]:
        return {n for n, each in self.tokenizer.get_added_tokens_decoder().items() if each.special}

    def grammar(self, schema: Mapping[str, Any], begun: str = "") -> Grammar:
        return Grammar(self.tokens, schema, self.size, begun)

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

"""Builds a prompt: token ids, where the media embeddings go, and each token's position."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer

from mmexport.runtime.bundle.contract import FIRST_QUERY_ROW, TEXT_ROW
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.bundle.preprocessing import KINDS, Rule
from mmexport.runtime.errors import ContextLengthError, MMExportError
from mmexport.runtime.inputs.chat_template import ChatTemplate
from mmexport.runtime.inputs.messages import Turn
from mmexport.runtime.inputs.rendering import NEW_TURN, RenderOptions
from mmexport.runtime.media.io.pdf import FEWER_PAGES, PdfPage
from mmexport.runtime.media.processors.base import PlannedMedia, Span
from mmexport.runtime.media.processors.registry import Media, Processors, check_kinds, kind_of
from mmexport.runtime.utils import Array


@dataclass(frozen=True)
class Prompt:
    token_ids: Array  # [tokens]
    merge_index: Array  # [tokens]: a row of the media embeddings, TEXT_ROW, or a query's code
    positions: Array  # [axes, tokens]
    media: Sequence[PlannedMedia]
    adapter: int = 0  # its number, or 0 for none

    def __len__(self) -> int:
        return len(self.token_ids)

    def continued(self, token_ids: Sequence[int]) -> "Prompt":
        """This prompt with text tokens appended."""
        steps = self.positions.max() + 1 + np.arange(len(token_ids))
        return Prompt(
            np.append(self.token_ids, np.array(token_ids, np.int32)),
            np.append(self.merge_index, np.full(len(token_ids), TEXT_ROW)),
            np.hstack([self.positions, np.tile(steps, (len(self.positions), 1))]),
            self.media,
            self.adapter,
        )


@dataclass(frozen=True)
class RawPrompt:
    """Prompt text that skips the chat template, and whose control tokens take effect."""

    text: str
    media: Sequence[Media]  # each kind in the order of its placeholders


Conversation = Sequence[Turn] | RawPrompt


def begun_answer(conversation: Conversation, options: RenderOptions) -> str:
    """The text of the message that the model is to continue, if there is one."""
    if isinstance(conversation, RawPrompt) or not options.continue_final_message:
        return ""
    return "".join(part for part in conversation[-1].parts if isinstance(part, str))


class PromptBuilder:
    def __init__(self, manifest: Manifest, tokenizer: Tokenizer) -> None:
        self._manifest = manifest
        self._processors, placeholders = Processors(manifest.media), manifest.prompt.placeholders
        by_kind = self._processors.by_kind
        wrappers = {placeholders[kind]: each.wrapper for kind, each in by_kind.items()}
        context = manifest.limits.max_context
        self.template = ChatTemplate(manifest.prompt, tokenizer, context, wrappers)
        self._row_tokens = {k: placeholders[each.rows_as or k] for k, each in by_kind.items()}
        markers = [token for each in by_kind.values() for token in each.markers]
        ids = {token.content: id_ for id_, token in tokenizer.get_added_tokens_decoder().items()}
        self._media_ids = [ids[token] for token in (*self._row_tokens.values(), *markers)]
        self._query_ids: list[int] = []
        self._query_spans: list[Span] = []
        if (queries := manifest.queries) is not None:
            for count in queries.counts:
                tokens = (queries.opener, *[placeholders["image"]] * count, queries.closer)
                self._query_ids += [ids[token] for token in tokens]
                self._query_spans.append(Span((1, 1, count)))

    def __call__(
        self,
        conversation: Conversation,
        template: str | None = None,
        options: RenderOptions = NEW_TURN,
    ) -> Prompt:
        manifest, processors = self._manifest, self._processors.by_kind
        if isinstance(conversation, RawPrompt):
            items = self._placed(conversation)
        else:
            items = [item for turn in conversation for item in turn.media]
        media = self._processors.plan(items, manifest.row_width, manifest.limits.max_context)

        def expand(index: int, _placeholder: str) -> str:
            item = media[index]
            return processors[item.kind].prompt_text(item, self._row_tokens[item.kind])

        if isinstance(conversation, RawPrompt):
            ids = self.template.encode_raw(conversation.text, expand)
        else:
            ids = self.template.encode(conversation, expand, template, options)
        token_ids = np.array(ids + self._query_ids, np.int32)
        self._check_length(len(token_ids), media, sum(isinstance(each, PdfPage) for each in items))
        is_media = np.isin(token_ids, self._media_ids)
        if is_media[: len(ids)].sum() != sum(item.tokens for item in media):
            raise MMExportError("the prompt has an image's markers where there is no image")
        merge_index = np.where(is_media, np.cumsum(is_media) - 1, TEXT_ROW)
        query_rows = len(ids) + np.flatnonzero(is_media[len(ids) :])
        merge_index[query_rows] = FIRST_QUERY_ROW - np.arange(len(query_rows))
        spans = [span for item in media for span in processors[item.kind].spans(item)]
        positions = position_ids(manifest.positions.rule, is_media, spans + self._query_spans)
        return Prompt(token_ids, merge_index, positions, media)

    def _placed(self, raw: RawPrompt) -> list[Media]:
        check_kinds(self._manifest.media, raw.media)
        kinds = self.template.kinds_in(raw.text)
        given = {kind: [each for each in raw.media if kind_of(each) == kind] for kind in KINDS}
        for kind, token in self._manifest.prompt.placeholders.items():
            if kinds.count(kind) != len(given[kind]):
                raise MMExportError(
                    f"the prompt has {kinds.count(kind)} of {token}, and there are "
                    f"{len(given[kind])} {kind} inputs: write it once for each, or send messages"
                )
        return [given[kind].pop(0) for kind in kinds]

    def _check_length(self, length: int, media: Sequence[PlannedMedia], pages: int) -> None:
        manifest, limit = self._manifest, self._manifest.limits.max_context
        if length + manifest.writes_text <= limit:
            return
        remedy = "shorten the prompt"
        if media:
            largest = max(media, key=lambda item: item.tokens)
            remedy = self._processors.by_kind[largest.kind].shorter_prompt
        if pages > 1:
            remedy = FEWER_PAGES
        if length + manifest.writes_text <= (most := manifest.ceilings.context):
            remedy = f"rebuild with --max-context {min(1 << length.bit_length(), most)} or {remedy}"
        answer = " with the answer" if manifest.writes_text else ""
        raise ContextLengthError(
            f"prompt has {length:,} tokens, this bundle holds {limit:,}{answer}: {remedy}"
        )


def media_and_prompt(
    manifest: Manifest, conversation: Conversation, builder: PromptBuilder | None
) -> tuple[Sequence[PlannedMedia], Prompt | None]:
    """A request's planned media, and its prompt unless only the tower is to run."""
    if builder is not None:
        prompt = builder(conversation)
        return prompt.media, prompt
    assert not isinstance(conversation, RawPrompt)
    items = [item for turn in conversation for item in turn.media]
    context = manifest.limits.max_context
    return Processors(manifest.media).plan(items, manifest.row_width, context), None


# A position rule gives a span's [axes, tokens] offsets from its start, and the next token's offset.


def _sequential(span: Span) -> tuple[Array, int]:
    rows = math.prod(span.grid)
    return np.arange(rows)[None], rows


def _shared(span: Span) -> tuple[Array, int]:
    """Gives all tokens between the first and the last the same position."""
    return np.array([[0, *[1] * (math.prod(span.grid) - 2), 2]]), 3


def _grid(span: Span) -> tuple[Array, int]:
    offsets = np.indices(span.grid).reshape(3, -1)
    # Truncating the fp32 product is what makes times equal the source model's.
    offsets[0] = offsets[0].astype(np.float32) * np.float32(span.time_step)
    return offsets, int(offsets.max()) + 1


def _centred(span: Span) -> tuple[Array, int]:
    """Centres the height and width offsets on the span's start, so they can be negative."""
    steps, rows, columns = span.grid
    centre = np.array([[0], [(rows - 1) // 2], [(columns - 1) // 2]])
    return np.indices(span.grid).reshape(3, -1) - centre, steps


_RULES: dict[Rule, tuple[int, Callable[[Span], tuple[Array, int]]]] = {
    "sequential": (1, _sequential),
    "shared": (1, _shared),
    "grid": (3, _grid),
    "centred": (3, _centred),
}


def position_ids(rule: Rule, is_media: Array, spans: Sequence[Span]) -> Array:
    """A prompt's positions, [axes, tokens]. Its media tokens are those of `spans`, in order."""
    axes, offsets_of = _RULES[rule]
    positions = np.empty((axes, len(is_media)), np.int64)
    media_rows = np.flatnonzero(is_media)
    row = position = media_seen = 0
    for span in spans:
        start = media_rows[media_seen]
        positions[:, row:start] = position + np.arange(start - row)
        position += start - row
        offsets, advance = offsets_of(span)
        row = start + offsets.shape[1]
        positions[:, start:row] = position + offsets
        position += advance
        media_seen += offsets.shape[1]
    positions[:, row:] = position + np.arange(len(is_media) - row)
    return positions

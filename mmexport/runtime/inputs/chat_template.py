"""Renders and tokenises chat turns, such that nothing a user types becomes a control token."""

import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from mmexport.runtime.bundle.manifest import PromptSpec
from mmexport.runtime.bundle.preprocessing import Kind
from mmexport.runtime.errors import ContextLengthError, MMExportError
from mmexport.runtime.inputs.messages import Turn
from mmexport.runtime.inputs.rendering import NEW_TURN, RenderOptions, Template, escaped
from mmexport.runtime.inputs.tools import CallFormat, as_text, uses_tools
from mmexport.runtime.media.processors.registry import kind_of

# A Unicode noncharacter. Put inside users' text, it stops control tokens from matching; the
# bundle's tokenizer then deletes it, so the text is tokenised as if it had never been there.
BREAKER = "\ufdd0"
_START = "\ufdd1"  # another, which shows where a template put a caller's string
_CUT = "\ufdd2"  # another, at which text is tokenised in two parts, so no added token spans it
# More than any context holds. Tokenising takes some hundred bytes of memory per character.
MOST_CHARACTERS = 2_000_000
_SLICE = 100_000
DEFAULT_TEMPLATE = "default"  # transformers' name for it, which works whatever a bundle calls it
TOOL_TEMPLATE = "tool_use"  # transformers takes this one, if there is one, for a chat with tools


def load_tokenizer(path: Path) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise MMExportError(
            f"{path} is damaged ({error}): build the bundle from its checkpoint"
        ) from error


def pattern_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern that finds tokens as a tokenizer does, taking the longest at each place."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def broken(token: re.Match[str]) -> str:
    return token[0][0] + BREAKER + token[0][1:]


class _Marked(str):
    """Prints after `_START`, yet equals the caller's string, for a template's tests and lookups."""

    given: str

    def __eq__(self, other: object) -> bool:
        return self.given == other

    def __ne__(self, other: object) -> bool:
        return self.given != other

    def __hash__(self) -> int:
        return hash(self.given)


class ChatTemplate:
    """A model's templates. The control tokens are those that `tokenizer` marks as special."""

    def __init__(
        self,
        spec: PromptSpec,
        tokenizer: Tokenizer,
        context: float = math.inf,
        wrappers: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """`wrappers` has, by placeholder, any tokens around it that are expanded with it."""
        self._spec, self._context = spec, context
        self._wrapped = {each.join(pair): each for each, pair in (wrappers or {}).items() if pair}
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder().values()
        controls = [token.content for token in added if token.special]
        controls += spec.placeholders.values()  # a video's need not be a token
        self._control = pattern_of(controls)
        self._added = [token.content for token in added if not token.special]
        self._control_opener = pattern_of({token[0] for token in controls})
        self._unfinished = tuple({each[:n] for each in controls for n in range(1, len(each))})
        self._placeholder = pattern_of(spec.placeholders.values())
        self._templates = {name: Template(spec, name) for name in spec.templates}
        bos = spec.variables.get("bos_token", "")
        self._added_bos = bos if tokenizer.encode("").tokens == [bos] else ""

    def encode(
        self,
        turns: Sequence[Turn],
        expand: Callable[[int, str], str],
        name: str | None = None,
        options: RenderOptions = NEW_TURN,
    ) -> list[int]:
        """Tokenises a chat. `expand(index, placeholder)` gives the text for each media item."""
        texts = [part for turn in turns for part in turn.parts if isinstance(part, str)]
        texts += [str(value) for turn in turns for value in turn.fields.values()]
        self._check_size(sum(map(len, [*texts, options.answer_start])) + _size_of(options))
        rendered, wanted = self.render(turns, name, options), sum(len(turn.media) for turn in turns)
        if (placed := len(self._placeholder.findall(rendered))) != wanted:
            raise MMExportError(
                f"the chat template placed {placed} of {wanted} images, videos or recordings: "
                "put them in user messages"
            )
        if not rendered.startswith(self._added_bos):  # as transformers' processors do
            rendered = self._added_bos + rendered
        rendered += self._control.sub(broken, options.answer_start)
        return self._tokenize(rendered, expand, is_whole=True)

    def encode_raw(self, text: str, expand: Callable[[int, str], str]) -> list[int]:
        """Tokenises text without a template. The tokenizer adds its usual tokens, such as BOS."""
        self._check_size(len(text))
        return self._tokenize(text, expand, is_whole=False)

    def kinds_in(self, text: str) -> list[Kind]:
        """The kind of media of each placeholder in a text, in order."""
        kinds = {token: kind for kind, token in self._spec.placeholders.items()}
        return [kinds[token] for token in self._placeholder.findall(text)]

    def _check_size(self, characters: int) -> None:
        if characters > MOST_CHARACTERS:
            raise ContextLengthError(
                f"the prompt has {characters:,} characters, and the most is {MOST_CHARACTERS:,}"
            )

    def _check_by_slices(self, text: str) -> None:
        """Refuses a far too long text slice by slice, since tokenising it whole costs memory."""
        tokens = 0
        for start in range(0, len(text), _SLICE):
            tokens += len(self._tokenizer.encode_batch_fast([text[start : start + _SLICE]])[0])
            if tokens > 2 * self._context:
                raise ContextLengthError(
                    f"prompt has over {2 * self._context:,} tokens, this bundle holds "
                    f"{self._context:,}: shorten the prompt"
                )

    def _tokenize(self, text: str, expand: Callable[[int, str], str], is_whole: bool) -> list[int]:
        if len(text) > _SLICE:
            self._check_by_slices(text)
        for wrapped, placeholder in self._wrapped.items():
            text = text.replace(wrapped, placeholder)
        numbers = itertools.count()
        text = self._placeholder.sub(lambda found: expand(next(numbers), found[0]), text)
        # Unlike `Tokenizer.encode`, this releases the GIL, so the executor's loop keeps running.
        parts = text.split(_CUT) if is_whole else [text]
        encoded = self._tokenizer.encode_batch_fast(parts, add_special_tokens=not is_whole)
        if not (ids := [token_id for part in encoded for token_id in part.ids]):
            raise MMExportError("the prompt is empty")
        return ids

    def call_format(self, turns: Sequence[Turn], name: str | None) -> CallFormat | None:
        return self._chosen(turns, name, has_tools=True).call_format

    def _chosen(self, turns: Sequence[Turn], name: str | None, has_tools: bool) -> Template:
        has_video = any(kind_of(item) == "video" for turn in turns for item in turn.media)
        if name is None and has_tools and TOOL_TEMPLATE in self._templates:
            name = TOOL_TEMPLATE
        return self._named(self._spec.video_template if has_video and name is None else name)

    def _with_tools(
        self, template: Template, turns: Sequence[Turn], options: RenderOptions
    ) -> tuple[Sequence[Turn], RenderOptions]:
        """Keeps the template's own tags, as around a result, from being typed by tools or users."""
        if template.call_format is None:
            return as_text(turns, options.required_tools), replace(options, tools=())
        written = "\n".join(template.literals())
        tags = pattern_of(each for each in self._added if each[0] == "<" and each in written)

        def cut(value: Any) -> Any:
            return escaped(value, lambda text: tags.sub(lambda t: f"<{_CUT}{t[0][1:]}", text))

        def guarded(turn: Turn) -> Turn:
            parts = tuple(cut(turn.parts)) if turn.role in ("tool", "user") else turn.parts
            return replace(turn, parts=parts, fields=cut(turn.fields))

        return [*map(guarded, turns)], replace(options, tools=cut(options.tools))

    def render(
        self, turns: Sequence[Turn], name: str | None = None, options: RenderOptions = NEW_TURN
    ) -> str:
        """The prompt's text, with a `BREAKER` in each control token that the caller wrote."""
        template = self._chosen(turns, name, bool(options.tools))
        if options.tools or uses_tools(turns):
            turns, options = self._with_tools(template, turns, options)
        # Templates search, slice and compare their input, so it is changed as little as can be.
        text = template.render(turns, options, lambda each: self._control.sub(broken, each))
        # But they also join and edit it, which can put a control token together from pieces.
        safe = template.render(turns, options, lambda each: self._control_opener.sub(broken, each))
        if self._control.findall(text) != self._control.findall(safe):
            text = safe
        with suppress(MMExportError):
            text = self._without_built_tokens(text, template, turns, options)
        # Python's lists and ASCII JSON spell the breaker out.
        text = text.replace("<\\ufdd2", f"<{_CUT}")
        return re.sub(rf"({self._control_opener.pattern})\\ufdd0", rf"\1{BREAKER}", text)

    def _without_built_tokens(
        self, text: str, template: Template, turns: Sequence[Turn], options: RenderOptions
    ) -> str:
        """Breaks a control token that the template begins and the caller's string completes."""
        marked, found = template.render(turns, options, self._marked), self._control.findall(text)
        is_begun = (each.endswith(self._unfinished) for each in marked.split(_START)[:-1])
        if found == self._control.findall(marked) or not any(is_begun):
            return text
        with suppress(MMExportError):  # a variable may repeat its default
            usual = template.render(turns, replace(options, variables={}), self._marked)
            if found == self._control.findall(usual):
                return text
        return re.sub(rf"{_START}|\\ufdd1", BREAKER, marked)

    def _marked(self, text: str) -> str:
        marked = _Marked(text and _START + self._control_opener.sub(broken, text))
        marked.given = text
        return marked

    def _named(self, name: str | None) -> Template:
        if name is None or (name == DEFAULT_TEMPLATE and name not in self._templates):
            name = self._spec.default_template
        if name not in self._templates:
            raise MMExportError(
                f"this model has no template {name!r:.80}, only {', '.join(self._templates)}"
            )
        return self._templates[name]


def _size_of(options: RenderOptions) -> int:
    """The characters in a request's variables. Only plain data may reach a template."""
    try:
        given = [each for each in (options.variables, options.tools) if each]
        text = json.dumps(given, ensure_ascii=False) if given else ""
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise MMExportError(
            f"chat_template_kwargs and tools must hold JSON values: {error}"
        ) from error
    return len(text)

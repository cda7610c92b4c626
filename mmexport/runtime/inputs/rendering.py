"""Renders chat turns with a Jinja template, as transformers' `apply_chat_template` does."""

import json
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, Literal, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mmexport.runtime.bundle.manifest import PromptSpec
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.inputs.messages import Turn
from mmexport.runtime.inputs.tools import CallFormat, Tool, call_format
from mmexport.runtime.media.processors.registry import kind_of

Message = dict[str, Any]
# How a message that is all text is given to a template.
Form = Literal["parts", "string", "one part"]

# Finds a place in the rendered text. It is digits, which no filter changes.
_MARK = str(uuid.uuid4().int)
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class RenderOptions:
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    answer_start: str = ""  # follows the rendered chat
    tools: Sequence[Tool] = ()
    required_tools: Sequence[Tool] = ()  # those of which the answer must call one


NEW_TURN = RenderOptions()


class _Generation(Extension):
    """transformers' `generation` tag, which only marks text for a trainer."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this keeps the keys' order and escapes nothing for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _tojson
_ENVIRONMENT.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}


class Template:
    """One of a model's templates. It is compiled when it is first used."""

    def __init__(self, spec: PromptSpec, name: str) -> None:
        self._spec, self._source = spec, spec.templates[name]
        self._forms: dict[tuple[str, bool], Form] = {}

    @cached_property
    def _compiled(self) -> jinja2.Template:
        try:
            return _ENVIRONMENT.from_string(self._source)
        except jinja2.TemplateError as error:
            raise MMExportError(f"the chat template does not compile: {error}") from error

    def literals(self) -> list[str]:
        """The text that is written in the template, and the model's variables that it reads."""
        with suppress(jinja2.TemplateError):
            tree, variables = _ENVIRONMENT.parse(self._source), self._spec.variables
            return [
                *(each.data for each in tree.find_all(nodes.TemplateData)),
                *(str(each.value) for each in tree.find_all(nodes.Const)),
                *(variables.get(each.name, "") for each in tree.find_all(nodes.Name)),
            ]
        return []

    @cached_property
    def call_format(self) -> CallFormat | None:
        """How it writes tool calls, or None if it has no tools."""
        question = Turn("user", ("?",), True)
        return call_format(
            lambda turn, tools: self.render([question, turn], RenderOptions({}, False, tools=tools))
        )

    def takes_strings(self) -> bool:
        """Whether a user's content may be a string. Raises if the template does not compile."""
        _ = self._compiled
        return self._prints("user", "string", 1)

    def render(
        self,
        turns: Sequence[Turn],
        options: RenderOptions = NEW_TURN,
        escape: Callable[[str], str] = str,
    ) -> str:
        """The prompt's text. `escape` is applied to every string that comes from the caller."""
        messages = [self._message(turn, escape) for turn in turns]
        if options.continue_final_message:
            _mark_end(messages[-1])
        tools = {"tools": options.tools} if options.tools else {}
        variables = escaped({**options.variables, **tools}, escape)
        text = self._run(messages, variables, options.add_generation_prompt)
        return _up_to_mark(text) if options.continue_final_message else text

    def _run(self, messages: list[Message], variables: Mapping[str, Any], cue: bool) -> str:
        template = self._compiled
        given = {"tools": None, "documents": None, **self._spec.variables, **variables}
        try:
            return template.render(given, messages=messages, add_generation_prompt=cue)
        except Exception as error:  # a template is a program, and can raise anything
            raise MMExportError(f"the chat template refused these messages: {error}") from error

    def _message(self, turn: Turn, escape: Callable[[str], str]) -> Message:
        content: object
        if turn.media:
            # Some templates look for a part's key, and some repeat the placeholder themselves.
            content = [
                {"type": "text", "text": escape(part)}
                if isinstance(part, str)
                else {"type": (kind := kind_of(part)), kind: kind, "num_vision_tokens": 1}
                for part in turn.parts
            ]
        else:
            texts = [escape(part) for part in turn.parts if isinstance(part, str)]
            content = _content(texts, self._form(turn.role, turn.is_plain))
        fields = escaped(turn.fields, escape)
        if reasoning := [fields[name] for name in _REASONING_FIELDS if name in fields]:
            fields = {"thinking": reasoning[0], **fields, "reasoning_content": reasoning[0]}
        return {"role": turn.role, "content": content, **fields}

    def _form(self, role: str, is_plain: bool) -> Form:
        """The caller's form of content, or another if the template would drop or misprint that.

        A template may take only strings or only parts, and treat each role differently.
        """
        if (role, is_plain) not in self._forms:
            forms: list[Form] = ["string", "parts"] if is_plain else ["parts", "string", "one part"]
            usual: Form = "string" if is_plain and self._spec.takes_strings else "parts"
            working = (form for form in forms if self._prints(role, form, 1 if is_plain else 2))
            self._forms[role, is_plain] = next(working, usual)
        return self._forms[role, is_plain]

    def _prints(self, role: str, form: Form, parts: int) -> bool:
        """Whether every part of a message reaches the prompt, and not as a Python list."""
        texts = [f"{_MARK}{number}" for number in range(parts)]
        message = {"role": role, "content": _content(texts, form)}
        if role == "user":  # a template may take the first message for the system's
            chats = [[message], [message, message]]
        else:
            user = self._message(Turn("user", ("?",)), str)
            chats = [[message, user] if role == "system" else [user, message, user]]
        for chat in chats:
            with suppress(MMExportError):
                text = self._run(chat, {}, True)
                if all(each in text for each in texts):
                    return f"'text': '{_MARK}" not in text
        return False


def _content(texts: Sequence[str], form: Form) -> object:
    if form == "string":
        return "".join(texts)
    return [{"type": "text", "text": t} for t in (texts if form == "parts" else ["".join(texts)])]


def escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {escaped(key, escape): escaped(each, escape) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(each, escape) for each in value]
    return escape(value) if isinstance(value, str) else value


def _mark_end(message: Message) -> None:
    """Marks where a message's text ends. The space shows whether the template trims it."""
    if isinstance(content := message["content"], str):
        message["content"] += f"{_MARK} "
    elif content[-1]["type"] == "text":
        content[-1]["text"] += f"{_MARK} "
    else:
        raise MMExportError(
            "the last message cannot be continued, since it does not end in text: "
            "add some, or set continue_final_message to false"
        )


def _up_to_mark(text: str) -> str:
    before, found, after = text.rpartition(_MARK)
    if not found:
        raise MMExportError(
            "the last message cannot be continued, since the chat template leaves it out: "
            "set continue_final_message to false"
        )
    return before if after.startswith(" ") else before.rstrip()

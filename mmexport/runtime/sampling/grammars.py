"""Writes a request's constraint as a grammar for llguidance: JSON, a pattern, choices or calls."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from mmexport.runtime.inputs.chat_template import pattern_of
from mmexport.runtime.inputs.json_requests import listed
from mmexport.runtime.inputs.tools import CallFormat, Tool
from mmexport.runtime.sampling.params import SamplingParams
from mmexport.runtime.sampling.schema import SchemaError, branches_of, unwrapped

MOST_CALLS = 16  # in one answer that must make calls
# Given a choice of white space, a model may write nothing else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OPENS_OBJECT = {"additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf"}


def grammar_of(
    settings: SamplingParams, form: CallFormat | None, controls: Mapping[str, int]
) -> str | None:
    """`form` is given if the answer may make calls. `controls` has the control tokens' ids."""
    rules, answers = _Rules(controls), []
    if settings.json_schema is not None:
        if form is None:
            return _json_grammar(settings.json_schema)
        answers.append(rules.json(unwrapped(settings.json_schema)))
    if settings.regex is not None:
        answers.append(rules.add(_regex(settings.regex)))
    answers += map(_quoted, settings.choices or ())
    tools = settings.callable_tools
    if form and (answers or settings.must_call or any(t["function"].get("strict") for t in tools)):
        call = rules.add(" | ".join(rules.after_tag(tool, form) for tool in tools))
        more = f"({rules.literal(form.separator + form.tag)} {call}){{0,{MOST_CALLS - 1}}}"
        calls = call if settings.calls_once else f"{call} {more}"
        if answers or settings.must_call:
            answers = [f"{rules.literal(form.tag)} {calls}", *answers * (not settings.must_call)]
        else:  # the text is free until it begins a call
            text = rules.terminal(_regex("(?s:.*)"))
            answers = [f"{rules.ending_with(text, form.tag)} {calls}", text]
    return "\n".join([f"start: {' | '.join(answers)}", *rules.lines]) if answers else None


def _json_grammar(schema: Mapping[str, Any]) -> str:
    try:
        return LLMatcher.grammar_from_json_schema(json.dumps(unwrapped(schema)), _SPACING)  # type: ignore[arg-type]
    except (ValueError, TypeError, RecursionError) as error:
        raise SchemaError.because(error) from error


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _regex(pattern: str) -> str:
    """A pattern as one terminal. A slash or a line break in it would end that."""
    return f"/{regex_to_lark(pattern, '')}/"


class _Rules:
    """The rules of a Lark grammar. Each method returns an expression for what it adds."""

    def __init__(self, controls: Mapping[str, int]) -> None:
        self.lines: list[str] = []
        self._controls, self._control = controls, pattern_of(controls)

    def add(self, expression: str, options: str = "") -> str:
        self.lines.append(f"{(name := f'rule{len(self.lines)}')}{options}: {expression}")
        return name

    def json(self, schema: Mapping[str, Any]) -> str:
        try:
            return self.add(f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}")
        except (ValueError, TypeError, RecursionError) as error:
            raise SchemaError.because(error) from error

    def literal(self, text: str) -> str:
        """Text of the template's, in which a control token is that token."""
        tokens = [f"<[{self._controls[each]}]>" for each in self._control.findall(text)]
        texts = [each and _quoted(each) for each in self._control.split(text)]
        return " ".join(each for pair in zip(texts, [*tokens, ""], strict=True) for each in pair)

    def after_tag(self, tool: Tool, form: CallFormat) -> str:
        """A call of `tool`, without the tag that opens it."""
        name, schema = tool["function"]["name"], dict(tool["function"].get("parameters") or {})
        schema.setdefault("type", "object")
        if not schema.keys() & _OPENS_OBJECT:  # a function takes no arguments but its own
            required = dict.fromkeys(map(str, listed(schema.get("required"))), True)
            own = schema.get("properties") or {}
            schema["additionalProperties"] = False
            schema["properties"] = {**own, **required, **own} if isinstance(own, dict) else own
        arguments = self._tagged(name, schema, form) if form.before_key else self.json(schema)
        start = self.literal(form.opening.removeprefix(form.tag) + name + form.after_name)
        return self.add(f"{start} {arguments} {self.literal(form.closing)}")

    def _tagged(self, name: str, schema: Mapping[str, Any], form: CallFormat) -> str:
        properties, required = schema.get("properties", {}), listed(schema.get("required"))
        unkept = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "minProperties"}
        if unkept or not isinstance(properties, dict) or any(n not in properties for n in required):
            raise SchemaError.because(
                f"this model writes each argument apart, so the parameters of {name} must be "
                "listed under properties"
            )
        arguments = []
        for key, own in properties.items():
            values = " | ".join(
                self._value(each, schema, form) for each in branches_of(own, schema)
            )
            start = f"{self.literal(form.before_key)} {_quoted(key)} {self.literal(form.after_key)}"
            arguments.append(f"({start} ({values})){'' if key in required else '?'}")
        return " ".join(arguments)

    def _value(self, branch: Mapping[str, Any], root: Mapping[str, Any], form: CallFormat) -> str:
        """A value and the text that ends it."""
        ending = self.literal(form.after_value)
        if branch.get("type") != "string":
            definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
            return f"{self.json({**definitions, **branch})} {ending}"
        if choices := [branch["const"]] if "const" in branch else listed(branch.get("enum")):
            texts = (_quoted(each) for each in choices if isinstance(each, str))
            return f"({' | '.join(texts)}) {ending}"
        return self.ending_with(self.terminal(_string_pattern(branch)), form.after_value)

    def ending_with(self, terminal: str, ending: str) -> str:
        """Text that goes up to the first `ending`, and includes it."""
        if self._control.search(ending):
            return f"{self.add(terminal)} {self.literal(ending.lstrip())}"
        return self.add(f"{terminal} {self.literal(ending)}", "[lazy]")

    def terminal(self, expression: str) -> str:
        self.lines.append(f"{(name := f'TEXT{len(self.lines)}')}: {expression}")
        return name


_DATE, _TIME = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])", r"([01]\d|2[0-3])(:[0-5]\d){2}"
_FORMATS = {
    "date": _DATE,
    "time": rf"{_TIME}(Z|[+-]\d\d:\d\d)",
    "date-time": rf"{_DATE}T{_TIME}(Z|[+-]\d\d:\d\d)",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": r"[A-Za-z0-9._+-]+@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
    "uri": r"[a-z][a-z0-9+.-]*:[A-Za-z0-9._~:/?#@!$&'()*+,;=%-]+",
}


def _string_pattern(schema: Mapping[str, Any]) -> str:
    """A terminal for a string that is written without quotes."""
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    patterns: list[str] = [f"(?s:.{{{least},{most}}})"]
    if "pattern" in schema:  # which may match anywhere, unless it is anchored
        pattern = str(schema["pattern"])
        start, end = ("" if is_ else "(?s:.*)" for is_ in (pattern[:1] == "^", pattern[-1:] == "$"))
        patterns.append(f"{start}(?:{pattern.removeprefix('^').removesuffix('$')}){end}")
    if "format" in schema:
        if (known := _FORMATS.get(str(schema["format"]))) is None:
            raise SchemaError.because(f"the format {schema['format']!r:.40} cannot be kept to here")
        patterns.append(known.replace(r"\d", "[0-9]"))
    return " & ".join(map(_regex, patterns))

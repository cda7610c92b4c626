"""Reads a request's JSON schema, and refuses one that would take too long to compile."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from mmexport.runtime.errors import MMExportError
from mmexport.runtime.inputs.json_requests import listed, parse_object

MOST_LEVELS = 1000  # llguidance compiles by recursion, and a few thousand overflow its stack
MOST_VALUES = 25_000
MOST_CHARACTERS = 250_000  # in names and values. Titles and descriptions cost nothing.
MOST_PROPERTIES = 5000
# The time grows with the square of one object's properties, and doubles with a string's patterns.
MOST_IN_OBJECT, MOST_PATTERN_PROPERTIES, MOST_PATTERNS = 1000, 100, 14

ANY_OBJECT = {"type": "object"}
_OPENAI_WRAPPER = {"name", "description", "strict", "schema"}
_DEFINITIONS = {"$defs", "definitions"}
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("discriminator", "$comment", "$schema"),
}
_SCHEMAS_BY_NAME = ("properties", "patternProperties")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")


class SchemaError(MMExportError):
    """An unusable JSON schema. It is the request's fault, even if found only while decoding."""

    @classmethod
    def because(cls, reason: object, what: str = "JSON schema") -> "SchemaError":
        return cls(f"the {what} cannot be used: {reason!s:.300}")


def schema_in(json_schema: object, guided_json: object, response_format: object) -> object:
    """The one schema that a request's fields ask for, or None."""
    given, wants_json = [json_schema, guided_json], False
    match response_format:
        case None:
            pass
        case {"type": "text" | "json_object" | "json_schema" as kind, **rest}:
            given += [rest.pop("schema", None), rest.pop("json_schema", None)]
            if unknown := {str(k) for k, v in rest.items() if v is not None} - _OPENAI_WRAPPER:
                raise MMExportError(
                    f"response_format has {min(unknown)!r:.80}: put the schema under json_schema"
                )
            wants_json = kind != "text"
        case _:
            raise MMExportError(
                "response_format must have the type text, json_object or json_schema"
            )
    schemas = [unwrapped(each) for each in given if each is not None]
    first, *others = [each for each in schemas if each is not ANY_OBJECT] or [None]
    if any(each != first for each in others):
        raise MMExportError(
            "json_schema, guided_json and response_format give different schemas: keep one"
        )
    return ANY_OBJECT if first is None and (wants_json or schemas) else first


def unwrapped(schema: Any) -> Any:
    """A schema as an object, out of OpenAI's wrapper, which as a schema would allow anything."""
    if isinstance(schema, str):
        schema = parse_object(schema, "the JSON schema")
    if not isinstance(schema, Mapping):
        raise MMExportError(f"the JSON schema is {schema!r:.80}, and must be an object")
    is_bare = schema.keys() <= _OPENAI_WRAPPER and schema.keys() & {"name", "schema"}
    if is_bare or isinstance(schema.get("schema"), Mapping):
        return ANY_OBJECT if schema.get("schema") is None else unwrapped(schema["schema"])
    return schema


def branches_of(schema: object, root: Mapping[str, Any], depth: int = 8) -> list[dict[str, Any]]:
    """A value's alternatives, each with one type if it states any, and with `$ref` looked up."""
    if not isinstance(schema, Mapping) or not depth:
        return [{}]
    for key in ("$ref", "anyOf", "oneOf"):
        if key in schema:
            rest = {name: each for name, each in schema.items() if name != key}
            inner = [_pointed_at(root, str(schema[key]))] if key == "$ref" else listed(schema[key])
            if len(inner) > 1 and depth < 6:  # nested unions multiply
                break
            return [rest | each for one in inner for each in branches_of(one, root, depth - 1)]
    kinds = [kind for kind in listed(schema.get("type")) if isinstance(kind, str)]
    fixed = [schema["const"]] if "const" in schema else listed(schema.get("enum"))
    if not kinds and fixed and all(isinstance(each, str) for each in fixed):
        kinds = ["string"]
    return [{**schema, "type": kind} for kind in kinds] or [dict(schema)]


def _pointed_at(root: Mapping[str, Any], pointer: str) -> object:
    schema: object = root
    for step in unquote(pointer).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        schema = schema.get(name) if isinstance(schema, Mapping) else None
    return schema


def check_limits(schema: Mapping[str, Any]) -> None:
    try:
        _check_text(schema)
        _Measure(schema).of(schema)
    except RecursionError:
        raise SchemaError.because("it is nested too deeply") from None


def check_limits_together(schemas: Sequence[Mapping[str, Any]]) -> None:
    """For the parameters of a request's tools, which are compiled into one grammar."""
    check_limits({"prefixItems": [{"$defs": {"own": each}} for each in schemas]})
    for each in schemas:
        check_limits(each)


def _check(count: int, most: int, what: str) -> None:
    if count > most:
        raise SchemaError.because(
            f"it has over {most:,} {what}, which is the most: make it smaller"
        )


def _check_text(schema: Mapping[str, Any]) -> None:
    """Limits a schema as it is written.

    A path passes each `$ref` at most once, so the sum of their deepest uses bounds the depth.
    """
    deepest: dict[str | None, int] = {}
    characters = 0
    for count, (depth, key, value) in enumerate(_values(schema, "", 1), 1):
        _check(count, MOST_VALUES, "values")
        counts = isinstance(value, str) and key not in _ANNOTATIONS
        characters += len(key) + (len(str(value)) if counts else 0)
        if isinstance(value, Mapping):
            reference = value["$ref"] if isinstance(value.get("$ref"), str) else None
            deepest[reference] = max(deepest.get(reference, 0), depth)
    _check(characters, MOST_CHARACTERS, "characters in names and values")
    if sum(deepest.values()) > MOST_LEVELS:
        raise SchemaError.because(
            f"its $refs could nest it over {MOST_LEVELS} deep: use fewer definitions"
        )


def _values(value: object, key: str, depth: int) -> Iterator[tuple[int, str, object]]:
    yield depth, key, value
    if isinstance(value, Mapping):
        for name, each in value.items():
            yield from _values(each, str(name), depth + 1)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _values(each, "", depth)


class _Size(NamedTuple):
    """A schema's size once it is multiplied out into alternatives, as llguidance compiles it."""

    alternatives: int = 1
    properties: int = 0  # in all
    in_object: int = 0
    pattern_properties: int = 0
    patterns: int = 0  # that one string may have to match


class _Measure:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root, self._sizes = root, dict[int, _Size]()
        self._definitions: dict[str, object] = {}

    def of(self, schema: object) -> _Size:
        if not isinstance(schema, Mapping):
            return _Size()
        if id(schema) not in self._sizes:
            self._sizes[id(schema)] = _Size()  # for a definition that refers to itself
            self._sizes[id(schema)] = size = self._measured(schema)
            _check(size.in_object, MOST_IN_OBJECT, "properties in one object")
            _check(size.properties, MOST_PROPERTIES, "properties, counting each alternative's")
            _check(size.pattern_properties, MOST_PATTERN_PROPERTIES, "patternProperties together")
            _check(size.patterns, MOST_PATTERNS, "patterns joined by allOf or $ref")
        return self._sizes[id(schema)]

    def _measured(self, schema: Mapping[str, Any]) -> _Size:
        members = listed(schema.get("allOf"))
        unions = [each for key in ("anyOf", "oneOf") if (each := listed(schema.get(key)))]
        # A definition is compiled once, and again wherever further keywords extend it.
        extends = len(members) > 1 or len(schema.keys() - _ANNOTATIONS - _DEFINITIONS) > 1
        size_of = self._with_definition if extends else self.of
        parts = [self._own(schema), *map(size_of, members)]
        parts += [_any_of(list(map(size_of, each))) for each in unions]
        if extends and "$ref" in schema:
            parts.append(self._with_definition({"$ref": schema["$ref"]}))
        size = _all_of(parts)
        defined = [self.of(each) for key in _DEFINITIONS for each in _named(schema, key).values()]
        return size._replace(properties=size.properties + sum(each.properties for each in defined))

    def _own(self, schema: Mapping[str, Any]) -> _Size:
        names = {*_named(schema, "properties"), *map(str, listed(schema.get("required")))}
        inner = [self.of(each) for key in _SCHEMAS_BY_NAME for each in _named(schema, key).values()]
        inner += [self.of(each) for key in _SCHEMAS for each in listed(schema.get(key))]
        return _Size(
            properties=len(names) + sum(each.properties for each in inner),
            in_object=len(names),
            pattern_properties=len(_named(schema, "patternProperties")),
            patterns=max([int("pattern" in schema), *(each.patterns for each in inner)]),
        )

    def _with_definition(self, schema: object) -> _Size:
        """The size of a schema, or if it is only a `$ref`, of what that points to."""
        return self.of(self._resolved(schema))

    def _resolved(self, schema: object) -> object:
        if not isinstance(schema, Mapping) or schema.keys() - _ANNOTATIONS != {"$ref"}:
            return schema
        if (pointer := str(schema["$ref"])) not in self._definitions:
            self._definitions[pointer] = None  # which ends a circle
            self._definitions[pointer] = self._resolved(_pointed_at(self._root, pointer))
        return self._definitions[pointer]


def _any_of(sizes: Sequence[_Size]) -> _Size:
    alternatives, properties, *others = zip(*sizes, strict=True)
    return _Size(sum(alternatives), sum(properties), *map(max, others))


def _all_of(sizes: Sequence[_Size]) -> _Size:
    """Every alternative of one part is joined with every alternative of the others."""
    alternatives = math.prod(each.alternatives for each in sizes)
    _check(alternatives, MOST_VALUES, "alternatives")
    properties = sum(each.properties * alternatives // each.alternatives for each in sizes)
    return _Size(alternatives, properties, *map(sum, list(zip(*sizes, strict=True))[2:]))


def _named(schema: Mapping[str, Any], key: str) -> Mapping[str, object]:
    return value if isinstance(value := schema.get(key), Mapping) else {}

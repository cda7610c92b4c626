"""Reads a request's sampling parameters, under `Pipeline`'s, OpenAI's or vLLM's names."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, TypedDict, cast

from pydantic import Field, NonNegativeInt, ValidationError

from mmexport.runtime.bundle.manifest import SamplingDefaults
from mmexport.runtime.errors import MMExportError, first_problem
from mmexport.runtime.inputs.json_requests import parse_object
from mmexport.runtime.inputs.prompt import Conversation, RawPrompt
from mmexport.runtime.inputs.rendering import RenderOptions
from mmexport.runtime.inputs.tools import AUTO, MOST_TOOLS, NONE, Tool, check_tools, name_in
from mmexport.runtime.sampling.schema import (
    ANY_OBJECT,
    check_limits,
    check_limits_together,
    schema_in,
    unwrapped,
)

MOST_LOGPROBS = 20
MOST_STOPS, LONGEST_STOP = 64, 256  # the loop searches for stop strings at every step
MOST_ANSWERS = 16  # for `n`, and for `num_beams`
LONGEST_REGEX, MOST_CHOICES, LONGEST_CHOICE = 4000, 1000, 200

_LENGTH_NAMES = ("max_new_tokens", "max_completion_tokens", "max_tokens")  # the first given counts
_NOT_VARIABLES = {"messages", "add_generation_prompt", "continue_final_message"}
_CONSTRAINTS = ("json_schema", "regex", "choices")
_NOT_WITH_BEAMS = ("presence_penalty", "frequency_penalty", "logit_bias")
_VLLMS = {
    **dict.fromkeys(("guided_regex", "structured_outputs.regex"), "regex"),
    **dict.fromkeys(("guided_choice", "structured_outputs.choice"), "choices"),
    "structured_outputs.json": "guided_json",
    "lora_name": "adapter",
}
# Request fields that the caller reads itself, or that do not affect the answer.
_NOT_SETTINGS = {
    *("messages", "template", "stream", "stream_options", "model", "id", "custom_id", "user"),
    *("metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"),
    *("prediction", "prompt_cache_options", "prompt_cache_retention"),
}
# Unsupported fields, each with the values that are accepted because they ask for nothing.
_HARMLESS: dict[str, list[object]] = {
    "best_of": [1],
    "min_tokens": [0],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"], []],
    "verbosity": ["medium"],
    "audio": [],
    "moderation": [],
    "web_search_options": [],
}


class Settings(TypedDict, total=False):
    """The settings that a caller may give. One left out or None takes the bundle's default."""

    max_new_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    logprobs: int | None
    json_schema: Mapping[str, Any] | None
    skip_special_tokens: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None
    reasoning_effort: str | None
    language: str | None
    min_p: float | None
    regex: str | None
    choices: Sequence[str] | None
    n: int | None
    num_beams: int | None
    length_penalty: float | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    adapter: str | None


class SamplingParams(SamplingDefaults):
    """One request's sampling parameters: the bundle's defaults, with the caller's overrides."""

    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]] | None = None
    stop: tuple[Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)], ...] = Field(
        (), max_length=MOST_STOPS
    )
    ignore_eos: bool = False
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    json_schema: dict[str, Any] | None = None
    skip_special_tokens: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default={})
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    language: str | None = Field(None, max_length=64)  # that is spoken
    regex: str | None = Field(None, min_length=1, max_length=LONGEST_REGEX)
    choices: tuple[Annotated[str, Field(min_length=1, max_length=LONGEST_CHOICE)], ...] | None = (
        Field(None, min_length=1, max_length=MOST_CHOICES)
    )
    n: int = Field(1, ge=1, le=MOST_ANSWERS)
    num_beams: int = Field(1, ge=1, le=MOST_ANSWERS)
    length_penalty: float = Field(1, ge=-10, le=10)
    tools: tuple[dict[str, Any], ...] = Field((), max_length=MOST_TOOLS)
    tool_choice: str | dict[str, Any] = AUTO
    parallel_tool_calls: bool = True
    adapter: str | None = Field(None, max_length=256)

    @property
    def callable_tools(self) -> list[Tool]:
        name = name_in(self.tool_choice)
        tools = () if self.tool_choice == NONE else self.tools
        return [tool for tool in tools if name in (None, tool["function"]["name"])]

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (AUTO, NONE)

    @property
    def calls_once(self) -> bool:
        return not self.parallel_tool_calls or name_in(self.tool_choice) is not None

    def check(self) -> None:
        """Refuses settings that contradict each other."""
        check_tools(self.tools, self.tool_choice)
        check_limits_together([each["function"].get("parameters") or {} for each in self.tools])
        forms = [name for name in _CONSTRAINTS if getattr(self, name) is not None]
        if len(forms) > 1:
            raise MMExportError(f"{forms[0]} and {forms[1]} each set the answer's form: keep one")
        if self.num_beams == 1:
            return
        if self.n > self.num_beams:
            raise MMExportError(f"n is {self.n}, above num_beams: raise that, or lower n")
        unfit = [*forms, *(name for name in _NOT_WITH_BEAMS if getattr(self, name))]
        unfit += ["logprobs"] * (self.logprobs is not None) + ["tools"] * bool(self.callable_tools)
        if unfit:
            raise MMExportError(f"beam search cannot use {unfit[0]}: leave out one of the two")

    def with_logprobs(self, alternatives: int) -> "SamplingParams":
        """For an output that needs log-probabilities, though its settings ask for none."""
        (changed := self.model_copy(update={"logprobs": alternatives})).check()
        return changed

    def render_options(self, conversation: Conversation) -> RenderOptions:
        """By default a last assistant message is continued, as in transformers' pipelines."""
        variables, cue = self.chat_template_kwargs, self.add_generation_prompt
        continues = self.continue_final_message
        if taken := variables.keys() & _NOT_VARIABLES:
            raise MMExportError(f"{min(taken)} belongs beside chat_template_kwargs, not in it")
        if continues and cue:
            raise MMExportError("continue_final_message and add_generation_prompt are both true")
        if isinstance(conversation, RawPrompt):
            if variables or cue or self.tools:
                raise MMExportError("a raw prompt skips the chat template: send messages instead")
        elif continues is None:
            continues = not cue and conversation[-1].role == "assistant"
        cue, required = not continues if cue is None else cue, self.callable_tools * self.must_call
        return RenderOptions(variables, cue, bool(continues), "", self.tools, required)


def resolve_params(defaults: SamplingDefaults, settings: Settings) -> SamplingParams:
    known = Settings.__annotations__
    if unknown := settings.keys() - known.keys():
        raise TypeError(f"unknown setting {min(unknown)!r}: the settings are {', '.join(known)}")
    given = {name: value for name, value in settings.items() if value is not None}
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    if "json_schema" in given:
        check_limits(unwrapped(given["json_schema"]))
    try:
        params = SamplingParams.model_validate(dict(defaults) | given)
    except ValidationError as error:
        raise MMExportError(first_problem(error)) from error
    params.check()
    if params.num_beams > 1 and "temperature" in given and params.temperature:
        raise MMExportError("beam search does not sample: set temperature to 0, or leave it out")
    return params


def template_of(fields: Mapping[str, Any]) -> str | None:
    if not isinstance(name := fields.get("template"), str | None):
        raise MMExportError("template must be the name of one of the model's")
    return name


def params_from_json(
    fields: Mapping[str, Any], defaults: SamplingDefaults, adapters: Sequence[str] = ()
) -> SamplingParams:
    """Reads a JSON request's parameters. A field that affects the answer is applied or refused."""
    given = {name: value for name, value in fields.items() if value is not None}
    if lengths := [given.pop(name) for name in _LENGTH_NAMES if name in given]:
        given["max_new_tokens"] = lengths[0]
    _rename_vllms(given)
    if (named := given.get("model")) in adapters and given.setdefault("adapter", named) != named:
        raise MMExportError("model and adapter name different adapters: keep one")
    for name in given.keys() & _HARMLESS.keys():
        if _as_number(value := given.pop(name)) not in _HARMLESS[name]:
            raise MMExportError(f"{name} is {value!r:.80}, which is not supported: leave it out")
    schemas = [given.pop(name, None) for name in ("json_schema", "guided_json", "response_format")]
    schema = schema_in(*schemas)
    # Asking for any JSON object must not undo the schema that a whole batch was given.
    if schema is not ANY_OBJECT or getattr(defaults, "json_schema", None) is None:
        given["json_schema"] = schema
    if isinstance(variables := given.get("chat_template_kwargs"), str):  # as in a form's field
        given["chat_template_kwargs"] = variables = parse_object(variables, "chat_template_kwargs")
    if isinstance(variables, dict):
        given["chat_template_kwargs"] = getattr(defaults, "chat_template_kwargs", {}) | variables
    if given.get("logprobs") is True:
        given["logprobs"] = given.pop("top_logprobs", 0)
    elif given.pop("top_logprobs", 0):
        raise MMExportError("top_logprobs needs logprobs to be true")
    elif given.get("logprobs") is False:
        del given["logprobs"]
    if _as_number(given.get("top_k")) == -1:
        given["top_k"] = 0
    if _as_number(given.get("top_p")) == 0:
        given |= {"top_p": 1, "top_k": 1}
    if isinstance(given.get("stop_token_ids"), list):
        all_ends = (*defaults.end_token_ids, *given.pop("stop_token_ids"))
        defaults = defaults.model_copy(update={"end_token_ids": all_ends})
    if isinstance(seed := given.get("seed"), int | str):
        with suppress(ValueError):
            given["seed"] = int(seed) % 2**64  # OpenAI's seeds may be negative
    settings = {name: value for name, value in given.items() if name not in _NOT_SETTINGS}
    try:
        return resolve_params(defaults, cast(Settings, settings))
    except TypeError as error:
        raise MMExportError(f"{error!s:.400}") from error


def _rename_vllms(given: dict[str, Any]) -> None:
    outputs = given.pop("structured_outputs", {})
    if not isinstance(outputs, dict):
        raise MMExportError("structured_outputs must be an object, with json, regex or choice")
    others = {
        f"structured_outputs.{key}": each for key, each in outputs.items() if each is not None
    }
    others |= {name: given.pop(name) for name in given.keys() & _VLLMS.keys()}
    for theirs, value in others.items():
        if theirs not in _VLLMS:
            raise MMExportError(f"{theirs:.80} is not supported: use json, regex or choice")
        if given.setdefault(_VLLMS[theirs], value) != value:
            raise MMExportError(f"{theirs} contradicts {_VLLMS[theirs]}: keep one")
    if given.pop("use_beam_search", False):
        given.setdefault("num_beams", given.pop("best_of", given.get("n", 1)))
        given.setdefault("temperature", 0)
        if _as_number(given["num_beams"]) == 1:
            raise MMExportError("use_beam_search needs a number of beams: set best_of or n above 1")
    if given.get("best_of") == given.get("n"):
        given.pop("best_of", None)
    if not given.get("tools") and given.get("tool_choice") == NONE:
        del given["tool_choice"]


def _as_number(value: object) -> object:
    """Converts numeric text to a float, as clients of Triton's vLLM backend often send it."""
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value

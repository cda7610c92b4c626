"""Turns a conversation and its settings into a request, checking all that needs no model run."""

import time
from dataclasses import replace

from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor.beam_search import Beam
from mmexport.runtime.executor.request import Group, Question, Request
from mmexport.runtime.inputs.languages import known_language
from mmexport.runtime.inputs.prompt import Conversation, PromptBuilder, RawPrompt, begun_answer
from mmexport.runtime.inputs.rendering import RenderOptions
from mmexport.runtime.inputs.tools import PLAIN_JSON, CallFormat
from mmexport.runtime.sampling.params import SamplingParams
from mmexport.runtime.sampling.preamble import Preamble, preamble_of
from mmexport.runtime.sampling.vocabulary import Vocabulary

_THINKING_SWITCH = "enable_thinking"  # as templates name it


def new_request(
    manifest: Manifest,
    builder: PromptBuilder,
    vocabulary: Vocabulary,
    conversation: Conversation,
    settings: SamplingParams,
    template: str | None,
    adapter: int,
) -> Request:
    """Builds and checks a request's prompt, and starts the request's clock."""
    started, is_raw = time.perf_counter(), isinstance(conversation, RawPrompt)
    options, effort = settings.render_options(conversation), settings.reasoning_effort
    begun, form = (
        begun_answer(conversation, options),
        _call_format(builder, conversation, settings, template),
    )
    if settings.num_beams > (slots := manifest.limits.max_batch):
        raise MMExportError(
            f"num_beams is {settings.num_beams}, and this bundle decodes {slots} at once: rebuild "
            f"it with --max-batch {settings.num_beams}"
        )
    if settings.language not in (None, "auto"):
        options = _with_language(options, manifest, str(settings.language), is_raw)
    elif manifest.language_tag and begun and not isinstance(conversation, RawPrompt):
        # A speech model's template may leave the assistant's messages out.
        conversation = conversation[:-1]
        options = RenderOptions(options.variables, answer_start=begun)
    has_switch = not is_raw and any(
        _THINKING_SWITCH in t for t in manifest.prompt.templates.values()
    )
    if effort and has_switch:
        switch = {_THINKING_SWITCH: effort != "none"}
        options = replace(options, variables={**switch, **options.variables})
    prompt = replace(builder(conversation, template, options), adapter=adapter)
    preamble = Preamble()
    if not is_raw and (manifest.language_tag or manifest.prompt.reasoning):
        preamble = preamble_of(manifest, vocabulary.last_turn(prompt.token_ids.tolist()), begun)
    if effort and not has_switch and preamble.is_reasoning == (effort == "none"):
        part = "a raw prompt" if is_raw else "this model's template"
        raise MMExportError(
            f"reasoning_effort (--thinking) is {effort!r}, and {part} has no switch for reasoning: "
            "leave it out"
        )
    room, answer = manifest.limits.max_context - len(prompt), preamble.answer_in(begun)
    question = Question(prompt, settings, vocabulary, room, started, answer, preamble, form)
    kind, group = Beam if settings.num_beams > 1 else Request, Group(settings.n)
    first, *others = (kind(question, group, n) for n in range(max(settings.n, settings.num_beams)))
    first.followers = others
    return first


def _call_format(
    builder: PromptBuilder, conversation: Conversation, settings: SamplingParams, name: str | None
) -> CallFormat | None:
    if isinstance(conversation, RawPrompt) or not settings.callable_tools:
        return None
    form = builder.template.call_format(conversation, name)
    if form is None and not settings.must_call:
        raise MMExportError(
            "tool_choice is 'auto', and this model's chat template has no tools, so it cannot "
            "decide whether to call one: set tool_choice to 'required', to one tool, or to 'none'"
        )
    return form or PLAIN_JSON


def _with_language(
    options: RenderOptions, manifest: Manifest, language: str, is_raw: bool
) -> RenderOptions:
    if (tag := manifest.language_tag) is None:
        raise MMExportError("this model cannot be told the language: leave it out")
    if is_raw or not options.add_generation_prompt:
        raise MMExportError("language needs messages whose answer has not begun")
    return replace(
        options, answer_start=tag.opening + known_language(language, tag.names) + tag.closing
    )

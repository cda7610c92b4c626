"""A checkpoint's tokenizer, chat template and generation defaults, in the bundle's form."""

import json
import re
from collections.abc import Collection
from typing import Any

import transformers
from pydantic import BaseModel, Field, PositiveInt
from tokenizers import Tokenizer

from mmexport.export.checkpoint import Checkpoint
from mmexport.export.rank_file import convert_rank_file
from mmexport.graphs.families.definition import Json, RankFile, TextDefinition, parse
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.manifest import PromptSpec, Sampling
from mmexport.runtime.messages import Turn
from mmexport.runtime.template import BREAKER, ChatTemplate

DEFAULT_MAX_NEW_TOKENS = 1024


class GenerationConfig(BaseModel):
    """The defaults are those of transformers, apart from the length."""

    do_sample: bool = False
    temperature: float = Field(1, ge=0)
    top_k: int = Field(50, ge=0)
    top_p: float = Field(1, gt=0, le=1)
    repetition_penalty: float = Field(1, gt=0)
    max_new_tokens: PositiveInt = DEFAULT_MAX_NEW_TOKENS
    eos_token_id: int | list[int] | None = None


class TextAssets:
    def __init__(self, checkpoint: Checkpoint, definition: TextDefinition) -> None:
        wrapper = _source_tokenizer(checkpoint, definition)
        source = wrapper.backend_tokenizer
        placeholders = {
            kind: _token(source, each) for kind, each in definition.placeholders.items()
        }
        controls = [*placeholders.values(), *(_token(source, t) for t in definition.control_tokens)]
        self.tokenizer = _guarded(source, controls, definition.visible_tokens)
        named = {k: v for k, v in wrapper.special_tokens_map.items() if isinstance(v, str)}
        prompt = PromptSpec(
            templates=dict(definition.templates)
            or {"chat": _without_training_tags(_chat_template(checkpoint))},
            variables=named | {f"{kind}_token": token for kind, token in placeholders.items()},
            takes_strings=True,
            placeholders=placeholders,
        )
        takes_strings = _renders_strings(ChatTemplate(prompt, self.tokenizer))
        self.prompt = prompt.model_copy(update={"takes_strings": takes_strings})
        self.sampling = _sampling(checkpoint, definition.generation_defaults, wrapper.eos_token_id)


def _source_tokenizer(checkpoint: Checkpoint, definition: TextDefinition) -> Any:
    # transformers merges tokenizer.json with the files beside it, and converts older vocabularies.
    folder, kind = checkpoint.folder, definition.tokenizer
    plain: Any = transformers.TokenizersBackend
    try:
        if isinstance(kind, RankFile):
            settings = checkpoint.json("tokenizer_config.json")
            added = settings.get("added_tokens_decoder", {})
            converted = convert_rank_file(folder / "tokenizer.model", kind.split_pattern, added)
            return plain(tokenizer_object=converted, eos_token=settings.get("eos_token"))
        loader: Any = plain if kind == "plain" else transformers.AutoTokenizer
        return loader.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # it raises many types for a bad file
        raise MMExportError(f"cannot read the tokenizer in {folder}: {error}") from error


def _token(tokenizer: Tokenizer, wanted: int | str) -> str:
    added = {id_: token.content for id_, token in tokenizer.get_added_tokens_decoder().items()}
    token = added.get(wanted) if isinstance(wanted, int) else wanted
    if token is None or token not in added.values():
        raise MMExportError(
            f"the tokenizer has no special token {wanted}, which this model's prompt needs: "
            "copy the tokenizer files from the base model"
        )
    return str(token)


def _guarded(source: Tokenizer, controls: Collection[str], visible: Collection[str]) -> Tokenizer:
    """Control tokens match before `BREAKER` is deleted, and other added tokens after it."""
    fields = json.loads(source.to_str())
    for token in fields["added_tokens"]:
        is_control = token["content"] in controls or token["special"]
        token["special"] = is_control and token["content"] not in visible
        token["normalized"] = not token["special"]
    delete = {"type": "Replace", "pattern": {"String": BREAKER}, "content": ""}
    normalizers = [delete, fields["normalizer"]] if fields["normalizer"] else [delete]
    fields["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
    fields["truncation"] = fields["padding"] = None
    return Tokenizer.from_str(json.dumps(fields))


def _chat_template(checkpoint: Checkpoint) -> str:
    """In the order that transformers' processors look."""
    for name in ("processor_config.json", "chat_template.json"):
        if isinstance(template := checkpoint.json(name).get("chat_template"), str):
            return template
    if (file := checkpoint.folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8-sig")
    if isinstance(template := checkpoint.json("tokenizer_config.json").get("chat_template"), str):
        return template
    raise MMExportError(
        f"{checkpoint.folder} has no chat template: copy chat_template.json or "
        "chat_template.jinja from the instruction-tuned model"
    )


def _without_training_tags(template: str) -> str:
    """transformers' `generation` block only marks the text that a trainer scores."""
    template = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", template)
    return re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", template)


def _renders_strings(template: ChatTemplate) -> bool:
    """Some templates take a string for a list of parts, and silently drop its text."""
    try:
        return "marker" in template.render([Turn("user", ("marker",), is_plain=True)])
    except MMExportError:
        return False


def _sampling(checkpoint: Checkpoint, defaults: Json, tokenizer_end: int | None) -> Sampling:
    fields = checkpoint.json("generation_config.json")
    if not fields:  # transformers then takes them from the model's config
        top_level = {k: v for k, v in checkpoint.config.items() if v is not None}
        fields = {**defaults, **(checkpoint.config.get("text_config") or {}), **top_level}
    config = parse(GenerationConfig, fields, "generation_config.json")
    end = tokenizer_end if config.eos_token_id is None else config.eos_token_id
    return Sampling(
        max_new_tokens=config.max_new_tokens,
        temperature=config.temperature if config.do_sample else 0,
        top_k=config.top_k,
        top_p=config.top_p,
        repetition_penalty=config.repetition_penalty,
        end_token_ids=(end,) if isinstance(end, int) else tuple(end or ()),
    )

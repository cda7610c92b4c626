"""Tools, bundles whose published templates have them, and a model that writes what it is told."""

import json
import shutil

from tokenizers import Tokenizer

from mmexport.export.build import build
from mmexport.export.options import BuildOptions, LimitOptions
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.enums import Target
from mmexport.runtime.sampling.sampler import Sampler
from tests.helpers.support import shared_reference

TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
# The first writes a call's arguments as JSON, and the second each between tags.
TEMPLATES = {
    "qwen3_vl": "Qwen3-VL-4B-Instruct/chat_template.json",
    "qwen3_5": "Qwen3.5-0.8B/chat_template.jinja",
}
PET = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["cat", "dog"], "type": "string"},
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 30},
        "toys": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["kind", "name"],
}
SCHEMAS = {"file_pet": PET, "time": {"type": "object", "properties": {}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does é.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
NAMED = {"type": "function", "function": {"name": "file_pet"}}


def with_tools(once, checkpoint, family):
    """A checkpoint with a published template and its tags, and its bundle."""

    def write(folder):
        shutil.copytree(checkpoint(family), folder, dirs_exist_ok=True)
        path = shared_reference().parent / "models" / "configs" / TEMPLATES[family]
        text = path.read_text(encoding="utf-8")
        template = json.loads(text)["chat_template"] if path.suffix == ".json" else text
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_tokens(TAGS)
        tokenizer.save(str(folder / "tokenizer.json"))

    source = once(f"{family} with tools", write)
    options = BuildOptions([Target.CPU], limits=LimitOptions(4000, 3))
    made = once(
        f"{family} tools", lambda new: build(Source(model=str(source)), new, options, print)
    )
    return source, made


def dictate(monkeypatch, token_ids):
    """Random weights never choose to call a tool, so each answer is given its tokens."""

    def next_token(sampler, *_):
        return next(vars(sampler).setdefault("dictated", iter(token_ids)))

    monkeypatch.setattr(Sampler, "__call__", next_token)

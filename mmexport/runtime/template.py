"""Chat turns to token ids, such that nothing a user types becomes a control token."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from mmexport.runtime.errors import MMExportError
from mmexport.runtime.manifest import PromptSpec
from mmexport.runtime.messages import Turn

# A Unicode noncharacter. Put inside users' text, it stops control tokens from matching; the
# bundle's tokenizer then deletes it, so the text is tokenised as if it had never been there.
BREAKER = "\ufdd0"


def load_tokenizer(path: Path) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise MMExportError(f"{path} is damaged ({error}): rebuild the bundle") from error


def _reject(message: str) -> NoReturn:
    raise TemplateError(message)


class ChatTemplate:
    def __init__(self, spec: PromptSpec, tokenizer: Tokenizer) -> None:
        self._spec = spec
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder().values()
        openers = "".join({token.content[0] for token in added if token.special})
        self._control_opener = re.compile(f"[{re.escape(openers)}]")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            self._template = environment.from_string(spec.template, {"raise_exception": _reject})
        except TemplateError as error:
            raise MMExportError(f"the chat template does not compile: {error}") from error

    def encode(self, turns: Sequence[Turn], image_texts: Sequence[str]) -> list[int]:
        """`image_texts` replace the template's image tokens, in order."""
        pieces = self.render(turns).split(self._spec.image_token)
        if len(pieces) - 1 != len(image_texts):
            raise MMExportError(
                f"the chat template placed {len(pieces) - 1} of {len(image_texts)} images: "
                "put images in user messages"
            )
        text = "".join(a + b for a, b in zip(pieces, [*image_texts, ""], strict=True))
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        if not ids:
            raise MMExportError("the chat template made an empty prompt of these messages")
        return ids

    def render(self, turns: Sequence[Turn]) -> str:
        messages = [{"role": turn.role, "content": self._content(turn)} for turn in turns]
        try:
            return self._template.render(
                self._spec.variables, messages=messages, add_generation_prompt=True
            )
        except (TemplateError, TypeError) as error:
            raise MMExportError(f"the chat template refused these messages: {error}") from error

    def _content(self, turn: Turn) -> object:
        parts = [self._part(part) for part in turn.parts]
        return parts[0]["text"] if turn.is_plain and self._spec.takes_strings else parts

    def _part(self, part: object) -> dict[str, str]:
        if not isinstance(part, str):
            return {"type": "image"}
        return {"type": "text", "text": self._control_opener.sub(rf"\g<0>{BREAKER}", part)}

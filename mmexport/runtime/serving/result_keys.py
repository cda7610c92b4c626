"""The `key` of an offline batch's result: digests of all that the answer depends on."""

import json
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

from mmexport.runtime.bundle.folder import TOKENIZER_FILE, digest_of_fields
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.disk_cache import digest_of_input
from mmexport.runtime.errors import MMExportError, UnknownModelError
from mmexport.runtime.inputs.json_requests import Line
from mmexport.runtime.sampling.params import SamplingParams, params_from_json, template_of
from mmexport.runtime.utils import key_of, strict_stamp_of

BASE_MODEL = "base"  # a line's `model` for no adapter, when there are some
IDS = ("id", "custom_id")
# These say where a bundle came from and how it runs. `sampling` counts through each line's options.
_NOT_THE_MODEL: dict[str, Any] = {
    **dict.fromkeys(("format_version", "mmexport_version", "source", "ceilings", "quality"), True),
    **dict.fromkeys(("sampling", "tower", "decoders", "devices", "file_sizes", "digests"), True),
    **dict.fromkeys(("drafter", "adapters"), True),
    "limits": {"max_batch", "max_draft_tokens", "max_adapters", "max_adapter_rank"},
}


class Key(NamedTuple):
    """An answer holds while `request` and `inputs` do. Keys of mmexport 0.1 have only the first."""

    request: str
    inputs: str = ""  # its media, its options and the bundle
    file: str = ""  # the name of the file of requests

    def __str__(self) -> str:
        return "-".join(self)

    @classmethod
    def parse(cls, text: str) -> "Key":
        return cls(*text.split("-", 2))


@dataclass(frozen=True, slots=True)
class KeyedLine:
    """What is remembered of a line while the output is matched with the requests."""

    number: int
    label: str
    request: str
    options: str
    media: tuple[str, ...]  # paths
    old_key: str  # as mmexport 0.1 wrote it

    def media_stamps(self) -> dict[str, tuple[int, ...]]:
        stamps = {}
        for path in self.media:
            with suppress(OSError, ValueError):
                stamps[path] = strict_stamp_of(Path(path))
        return stamps

    def has_newer_media(self, than: Path) -> bool:
        for path in self.media:
            with suppress(OSError, ValueError):  # media that is gone cannot be answered again
                if Path(path).stat().st_mtime_ns > than.stat().st_mtime_ns:
                    return True
        return False


def label_of(fields: Mapping[str, Any], number: int) -> str:
    """What tells a line from the others once it is edited: its id, or else its number."""
    return repr([fields[name] for name in IDS if fields.get(name) is not None] or number)


def digest_of_model(manifest: Manifest) -> str:
    """A digest of all in a bundle that its answers depend on."""
    # Defaults are left out, so that a release with one more field still resumes the file.
    rules = manifest.model_dump(mode="json", exclude=_NOT_THE_MODEL, exclude_defaults=True)
    files = [name for c in manifest.components for name in (c.weights, c.portable_graph)]
    digests = [manifest.digests.get(name) for name in (*files, TOKENIZER_FILE)]
    return digest_of_fields([rules, digests])


def digests_of_adapter(folder: Path) -> list[str]:
    return [digest_of_input(file) for file in sorted(folder.glob("adapter_*.*"))]


class Keys:
    def __init__(
        self,
        requests: Path,
        manifest: Manifest,
        defaults: SamplingParams,
        template: str | None,
        adapters: Mapping[str, Path] = {},
    ) -> None:
        if BASE_MODEL in adapters:
            raise MMExportError(f"{BASE_MODEL} names the model without an adapter: rename that one")
        self._adapters = {name: digests_of_adapter(folder) for name, folder in adapters.items()}
        self.file = key_of(requests.name)[:4]
        self._defaults, self._template = defaults, template
        self._default_template = manifest.prompt.default_template
        self._bundle = digest_of_model(manifest)
        weights = [each.export.digests.get(each.weights) for each in manifest.components]
        parts = manifest.media, manifest.prompt, defaults
        settings = [each.model_dump_json(exclude_defaults=True) for each in parts]
        self._old_run = key_of(weights, settings, template)

    def settings_of(self, fields: Mapping[str, Any]) -> SamplingParams:
        if self._adapters and (named := fields.get("model")) not in (
            None,
            BASE_MODEL,
            *self._adapters,
        ):
            known = ", ".join([BASE_MODEL, *self._adapters])
            raise UnknownModelError(f"there is no model {named!r:.80}: those here are {known}")
        return params_from_json(fields, self._defaults, list(self._adapters))

    def read(self, line: Line) -> KeyedLine:
        fields, options = dict[str, Any](), ""
        with suppress(Exception):  # a bad line fails when it is answered
            fields = line.request()
            settings = self.settings_of(fields)
            template = template_of(fields) or self._template or self._default_template
            options = key_of(settings.model_dump_json(exclude_defaults=True), template)
            if settings.adapter is not None:
                options = key_of(options, self._adapters[settings.adapter])
        # The order of keys counts inside the other fields: an answer follows its schema's.
        request = [(n, json.dumps(fields[n], sort_keys=n == "messages")) for n in sorted(fields)]
        return KeyedLine(
            line.number,
            label_of(fields, line.number),
            key_of(request)[:16],
            options,
            tuple(_paths_in(fields.get("messages"), line.file.parent)),
            key_of(self._old_run, sha256(line.content).digest())[:16],
        )

    def key(self, line: KeyedLine) -> Key:
        media = list(map(_content_of, line.media))
        return Key(line.request, key_of(self._bundle, line.options, media)[:16], self.file)


def _paths_in(value: object, folder: Path) -> Iterator[str]:
    """Every string of the messages that may name a file, under whichever key."""
    if isinstance(value, list):
        for item in value:
            yield from _paths_in(item, folder)
    elif isinstance(value, dict):
        for name, item in sorted(value.items()):
            if not (isinstance(item, str) and name in ("role", "content", "type", "text")):
                yield from _paths_in(item, folder)
    elif isinstance(value, str) and 0 < len(value) < 4096 and not value.startswith("data:"):
        with suppress(ValueError):
            is_url = value.startswith("file:/")
            yield url2pathname(urlsplit(value).path) if is_url else str(folder / value)


def _content_of(path: str) -> str | None:
    with suppress(OSError, ValueError):
        if (file := Path(path)).is_fifo():
            return uuid.uuid4().hex  # a pipe gives its content once, and other content next time
        if file.is_file():
            return digest_of_input(file)
    return None

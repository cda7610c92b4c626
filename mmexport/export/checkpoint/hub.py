"""Finds a checkpoint or adapter by folder or hub id, downloading only the files needed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from mmexport.export.checkpoint.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    INDEX_FILE,
    NESTED_COMPANIONS,
    NESTED_MODEL,
    QUANTISER_FILES,
    SINGLE_FILE,
    is_present,
    lacking,
    model_folder,
    read_config,
    read_json,
    weight_files,
)
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.errors import MMExportError

SETTINGS_FILES = [
    INDEX_FILE,
    ADAPTER_CONFIG,
    *QUANTISER_FILES,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
]
SLOW_TOKENIZER_FILES = ["merges.txt", "vocab.json"]


def locate_settings(source: Source, files: Sequence[str] = SETTINGS_FILES) -> tuple[Path, Source]:
    """The checkpoint's folder, perhaps without weights, and `source` pinned to a path or commit."""
    folder = Path(source.model).expanduser()
    if folder.is_dir():
        if source.revision is not None:
            raise MMExportError(f"--revision is for hub ids, and {source.model} is a folder")
        folder = _snapshot_in(folder) if folder.resolve().name.startswith("models--") else folder
        return folder, Source(model=str(folder.resolve()))
    if folder.is_file():
        raise MMExportError(
            f"{source.model} is GGUF, which is not read: use the safetensors release"
            if folder.suffix.lower() == ".gguf"
            else f"{source.model} is a single file: give the folder that holds the weights, "
            "the config and the tokenizer"
        )
    try:
        validate_repo_id(source.model)
    except HFValidationError as error:
        raise MMExportError(f"{source.model} is neither a folder nor a hub id") from error
    folder = _download(source, [*files, *(f"{NESTED_MODEL}/{name}" for name in files)])
    return folder, Source(model=source.model, revision=folder.name)


def locate(
    source: Source, check_config: Callable[[Mapping[str, Any]], object] | None = None
) -> tuple[Path, Source]:
    """The model's folder with its weights, and `source` pinned to a path or commit.

    `check_config` may refuse the model before the weights are downloaded.
    """
    root, pinned = locate_settings(source)
    folder = model_folder(root)
    _check_not_adapter(folder, source)
    if pinned.revision is not None:
        _require(pinned, folder / "config.json")
        if check_config is not None:
            check_config(read_config(folder))
        tokenizer_files = [] if (folder / "tokenizer.json").is_file() else SLOW_TOKENIZER_FILES
        weights = weight_files(folder)
        files = weights + tokenizer_files
        if folder != root:
            files = [f"{NESTED_MODEL}/{name}" for name in files] + NESTED_COMPANIONS
        _download(pinned, files)
        if weights == [SINGLE_FILE]:
            _require(pinned, folder / SINGLE_FILE)
    return folder, pinned


def locate_adapter(name: str) -> tuple[Path, str]:
    """The adapter's folder, and its absolute path or its hub id."""
    tokenizer_files = ["added_tokens.json", "tokenizer.json", "tokenizer_config.json"]
    files = [ADAPTER_CONFIG, ADAPTER_WEIGHTS, *tokenizer_files]
    folder, source = locate_settings(Source(model=name), files)
    return folder, source.model


def _snapshot_in(entry: Path) -> Path:
    """The snapshot folder to use from one model's entry in the hub cache."""
    snapshots, main = entry / "snapshots", entry / "refs" / "main"
    if not snapshots.is_dir():
        return entry
    found = {path.name: path for path in snapshots.iterdir() if path.is_dir()}
    commit = main.read_text().strip() if main.is_file() else None
    if commit in found:
        return found[commit]
    if len(found) != 1:
        raise MMExportError(
            f"{entry} is a hub cache entry with {len(found)} snapshots and no main one: "
            f"give the hub id, or a folder in {snapshots}"
        )
    return found.popitem()[1]


def _check_not_adapter(folder: Path, source: Source) -> None:
    """Refuse an adapter given as a model, or beside one, where transformers would apply it."""
    if not (adapter := read_json(folder / ADAPTER_CONFIG)):
        return
    if not any(is_present(folder / name) for name in ("config.json", SINGLE_FILE, INDEX_FILE)):
        base = adapter.get("base_model_name_or_path") or "its base model"
        raise MMExportError(
            f"{source.model} is an adapter, not a model: build {base} with --lora {source.model}"
        )
    if source.lora is None:
        raise MMExportError(
            f"{source.model} holds an adapter: build its base model with --lora {source.model}, "
            f"or remove {ADAPTER_CONFIG} if it is merged already"
        )


def _require(source: Source, path: Path) -> None:
    """Raise if a file is missing. The download was partial, so ask the hub what else there is."""
    if not is_present(path):
        with _hub_errors(source):
            names = HfApi().list_repo_files(source.model, revision=source.revision)
        raise lacking(source.model, path.name, map(Path, names))


def _download(source: Source, files: list[str]) -> Path:
    with _hub_errors(source):
        return Path(snapshot_download(source.model, revision=source.revision, allow_patterns=files))


@contextmanager
def _hub_errors(source: Source) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client passes on errors from its HTTP library
        raise MMExportError(f"{source.model} {_explain(error, source)}") from error


def _explain(error: BaseException, source: Source) -> str:
    if isinstance(error.__cause__, HfHubHTTPError):  # the client reports it as a cache miss
        error = error.__cause__
    log_in = "run hf auth login or set HF_TOKEN"
    if isinstance(error, GatedRepoError):
        return f"is gated: ask for access on its hub page, then {log_in}"
    if isinstance(error, RevisionNotFoundError):
        return (
            f"has no revision {source.revision or 'main'}: give --revision a branch, tag or commit"
        )
    if isinstance(error, RepositoryNotFoundError):
        return (
            "is not a folder, and the hub has no such model: "
            f"check the name, or {log_in} if it is private"
        )
    if isinstance(error, HfHubHTTPError):
        status = error.response.status_code
        if status in (401, 403):
            return (
                f"is not a folder, and is refused by the hub (HTTP {status}): "
                f"check the name, and {log_in}"
            )
        return f"cannot be downloaded, since the hub answers HTTP {status}: try again later"
    # The hub's own errors, and its HTTP library's, are OSErrors too.
    if type(error).__module__ == "builtins" and isinstance(error, OSError) and error.errno:
        return f"cannot be stored in the hub cache ({error}): make room, or set HF_HUB_CACHE"
    reason = " ".join(str(error.__cause__ or error).split())[:200]
    return (
        f"is not a folder or whole in the hub cache, and the hub cannot be reached ({reason}): "
        "check the network and HF_HUB_OFFLINE, or download it elsewhere and give its folder"
    )

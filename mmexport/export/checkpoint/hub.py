"""Finds a checkpoint or adapter by folder or hub id, downloading only the files needed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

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
    INDEX_FILE,
    NAMED_TEMPLATES,
    NESTED_COMPANIONS,
    NESTED_MODEL,
    QUANTISER_FILES,
    SINGLE_FILE,
    is_present,
    lacking,
    model_folder,
    read_json,
    weight_files,
)
from mmexport.runtime.adapters.peft import ADAPTER_CONFIG, BESIDE_ADAPTERS, WEIGHTS_PATTERNS
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.errors import MMExportError

MORE_TEMPLATES = f"{NAMED_TEMPLATES}/*.jinja"
SETTINGS_FILES = [
    MORE_TEMPLATES,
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
_OTHER_REVISION = "give --revision a branch, tag or commit"
_OTHER_BASE = (
    f"build that base model by its hub id without --revision, or remove revision from the "
    f"adapter's {ADAPTER_CONFIG}"
)


class Located(NamedTuple):
    folder: Path
    source: Source  # with each name pinned to a path or a commit
    adapters: list[Path]


def locate_settings(source: Source) -> Located:
    """The checkpoint's folder, perhaps without weights, at the revision of its adapters."""
    adapters = [_locate_adapter(name) for name in source.loras]
    asked = {
        name: str(revision)
        for name, (path, _) in zip(source.loras, adapters, strict=True)
        if (revision := read_json(path / ADAPTER_CONFIG).get("revision")) not in (None, "", "main")
    }
    if folder := _local_folder(source.model):
        if source.revision is not None:
            raise MMExportError(f"--revision is for hub ids, and {source.model} is a folder")
        folder = _local_snapshot(folder, asked)
        pinned = Source(model=str(folder.resolve()))
    else:
        folder = _hub_snapshot(source, asked)
        pinned = Source(model=source.model, revision=folder.name)
    pinned = pinned.with_loras([name for _, name in adapters])
    return Located(folder, pinned, [path for path, _ in adapters])


def locate(source: Source, check: Callable[[Path], None] | None = None) -> Located:
    """The model's folder with its weights. `check` may refuse it before those are downloaded."""
    root, pinned, adapters = locate_settings(source)
    folder = model_folder(root)
    _check_not_adapter(folder, source, adapters)
    if pinned.revision is not None:
        _require(pinned, folder / "config.json")
        if check is not None:
            check(folder)
        tokenizer_files = [] if (folder / "tokenizer.json").is_file() else SLOW_TOKENIZER_FILES
        weights = weight_files(folder)
        files = [SINGLE_FILE, *weights, *tokenizer_files]
        if folder != root:
            files = [f"{NESTED_MODEL}/{name}" for name in files] + NESTED_COMPANIONS
        _download(pinned, files)
        if weights == [SINGLE_FILE]:
            _require(pinned, folder / SINGLE_FILE)
    return Located(folder, pinned, adapters)


def _local_folder(name: str) -> Path | None:
    """The folder that a name stands for, or None for a hub id."""
    path = Path(name).expanduser()
    if path.is_file():
        raise MMExportError(
            f"{name} is GGUF, which is not read: use the safetensors release"
            if path.suffix.lower() == ".gguf"
            else f"{name} is a single file: give the folder that holds the weights, "
            "the config and the tokenizer"
        )
    return path if path.is_dir() else None


def _locate_adapter(name: str) -> tuple[Path, str]:
    """The adapter's folder, and its absolute path or `ID@COMMIT`."""
    if folder := _local_folder(name):
        folder = _local_snapshot(folder, {})
        return folder, str(folder.resolve())
    repository, _, revision = name.partition("@")
    folder = _download(
        Source(model=repository, revision=revision or None),
        [*SETTINGS_FILES, *SLOW_TOKENIZER_FILES, *WEIGHTS_PATTERNS],
        [*BESIDE_ADAPTERS, *(f"*/{pattern}" for pattern in WEIGHTS_PATTERNS)],
        f"give a branch, tag or commit, as in {repository}@main",
    )
    return folder, f"{repository}@{folder.name}"


def _hub_snapshot(source: Source, asked: dict[str, str]) -> Path:
    """`asked` has the revision of the base model that each adapter was trained on, if it says."""
    files = [*SETTINGS_FILES, *(f"{NESTED_MODEL}/{name}" for name in SETTINGS_FILES)]
    folder = _download(source, files) if source.revision or not asked else None
    for adapter, revision in asked.items():
        remedy = f"the adapter {adapter} was trained on it, so {_OTHER_BASE}"
        own = _download(Source(model=source.model, revision=revision), files, remedy=remedy)
        if (folder := folder or own) != own:
            raise _other_revision(adapter, revision, folder.name)
    assert folder is not None
    return folder


def _local_snapshot(folder: Path, asked: dict[str, str]) -> Path:
    """The folder to read. Only in the hub cache is a folder's commit known, and checked."""
    path = folder.resolve()
    is_snapshot = path.parent.name == "snapshots"
    entry = path.parent.parent if is_snapshot else path
    if not entry.name.startswith("models--") or not (entry / "snapshots").is_dir():
        return folder
    found = {each.name: each for each in (entry / "snapshots").iterdir() if each.is_dir()}

    def snapshot_of(revision: str) -> Path | None:
        ref = entry / "refs" / revision
        commit = ref.read_text().strip() if ref.is_file() else revision
        return next((each for name, each in found.items() if name.startswith(commit)), None)

    if not is_snapshot:
        wanted = snapshot_of(next(iter(asked.values()), "main"))
        if wanted is None and len(found) != 1:
            raise MMExportError(
                f"{folder} is a hub cache entry with {len(found)} snapshots and no "
                f"{next(iter(asked.values()), 'main')} one: "
                f"give the hub id, or a folder in {folder / 'snapshots'}"
            )
        path = wanted or next(iter(found.values()))
    for adapter, revision in asked.items():
        if snapshot_of(revision) != path:
            raise _other_revision(adapter, revision, path.name)
    return path


def _other_revision(adapter: str, revision: str, commit: str) -> MMExportError:
    return MMExportError(
        f"the adapter {adapter} was trained on revision {revision} of its base model, and this "
        f"would be {commit}: {_OTHER_BASE}"
    )


def _check_not_adapter(folder: Path, source: Source, adapters: list[Path]) -> None:
    """Refuse an adapter given as a model, or beside one, where transformers would apply it."""
    if not (adapter := read_json(folder / ADAPTER_CONFIG)):
        return
    if not any(is_present(folder / name) for name in ("config.json", SINGLE_FILE, INDEX_FILE)):
        base = adapter.get("base_model_name_or_path") or "its base model"
        raise MMExportError(
            f"{source.model} is an adapter, not a model: build {base} with --lora {source.model}"
        )
    by_name = source.model in (name.partition("@")[0] for name in source.loras)
    if not by_name and not any(map(folder.samefile, adapters)):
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


def _download(
    source: Source, files: list[str], ignored: Sequence[str] = (), remedy: str = _OTHER_REVISION
) -> Path:
    """`remedy` is for an unknown revision."""
    try:
        validate_repo_id(source.model)
    except HFValidationError as error:
        raise MMExportError(f"{source.model} is neither a folder nor a hub id") from error
    with _hub_errors(source, remedy):
        folder = snapshot_download(
            source.model, revision=source.revision, allow_patterns=files, ignore_patterns=[*ignored]
        )
    return Path(folder)


@contextmanager
def _hub_errors(source: Source, remedy: str = _OTHER_REVISION) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client passes on errors from its HTTP library
        raise MMExportError(f"{source.model} {_explain(error, source, remedy)}") from error


def _explain(error: BaseException, source: Source, remedy: str) -> str:
    if isinstance(error.__cause__, HfHubHTTPError):  # the client reports it as a cache miss
        error = error.__cause__
    log_in = "run hf auth login or set HF_TOKEN"
    if isinstance(error, GatedRepoError):
        return f"is gated: ask for access on its hub page, then {log_in}"
    if isinstance(error, RevisionNotFoundError):
        return f"has no revision {source.revision or 'main'}: {remedy}"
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

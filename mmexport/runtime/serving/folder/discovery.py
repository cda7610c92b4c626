"""Finds the files that a user's folders, patterns and paths stand for, in a natural order."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from mmexport.runtime.errors import MMExportError

MOST_FILES = 1_000_000
_WILDCARD = re.compile(r"[*?[]")
_LETTER_OR_SET = re.compile(r"\[.+?\]|([A-Za-z])")
_LITTER = ("thumbs.db", "desktop.ini")  # which Windows hides, and other systems show


class Found(NamedTuple):
    path: Path
    relative: Path  # to the folder that holds all that the user gave
    is_named: bool  # by the user, so it may not be skipped


def find_files(given: Sequence[str]) -> list[Found]:
    """Each file once, in the order of the arguments. Folders are searched to any depth."""
    files: dict[Path, tuple[Path, bool]] = {}
    roots, seen = [], set[Path]()
    for text in given:
        root, matches = _expand(text)
        roots.append(_absolute(root))
        named = _path_of(text)
        for match in matches:
            for path in _walk(match, seen) if match.is_dir() else [match]:
                files.setdefault(_absolute(path), (path, path == named))
                if len(files) > MOST_FILES:
                    raise MMExportError(
                        f"there are over {MOST_FILES:,} files, which is the most: give one "
                        "subfolder at a time"
                    )
    if not files:
        raise MMExportError(f"there are no files in {', '.join(given)}")
    common = os.path.commonpath([*roots, *(path.parent for path in files)])
    return [Found(path, key.relative_to(common), own) for key, (path, own) in files.items()]


def _absolute(path: Path) -> Path:
    """Links are not resolved, so that a result is named as the user knows its file."""
    return Path(os.path.normpath(path.absolute()))


def _path_of(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111  (which takes ~scan.pdf for a file)


def _expand(text: str) -> tuple[Path, list[Path]]:
    """The folder that an argument starts from, and the files and folders that it matches."""
    path = _path_of(text)
    if text and path.exists():
        return path if path.is_dir() else path.parent, [path]
    if not _WILDCARD.search(text):
        raise MMExportError(f"there is no file or folder {text!r}")
    # A folder that exists is meant literally, even as `scans [2026]`.
    root = next((each for each in path.parents if each.is_dir()), Path())
    root = root.joinpath(
        *takewhile(lambda p: not _WILDCARD.search(p), path.relative_to(root).parts)
    )
    # `*.pdf` also means `.PDF`, as scanners write it.
    pattern = _LETTER_OR_SET.sub(
        lambda found: f"[{found[0].lower()}{found[0].upper()}]" if found[1] else found[0],
        str(path.relative_to(root)),
    )
    names = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207  (skips hidden files)
    if not names:
        raise MMExportError(f"no file matches {text!r}")
    # Links may lead to a folder by many ways, of which the shortest is kept.
    longest_first = map(Path, sorted(names, key=len, reverse=True))
    unique = {((root / name).parent.resolve(), name.name): name for name in longest_first}
    return root, [root / name for name in sorted(map(str, unique.values()), key=_natural)]


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in seen:  # a link may lead back to it
        return
    seen.add(real)
    try:
        paths = sorted(folder.iterdir(), key=lambda path: _natural(path.name))
    except OSError:
        yield folder  # which then fails as a file does, with the reason
        return
    for path in paths:
        if not path.name.startswith((".", "~$")) and path.name.lower() not in _LITTER:
            yield from _walk(path, seen) if os.path.isdir(path) else [path]  # noqa: PTH112


def _natural(name: str) -> tuple[list[str | int], str]:
    """A sort key that ignores case, and puts scan2 before scan10."""
    pieces = re.split(r"([0-9]+)", name.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name

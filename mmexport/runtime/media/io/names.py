"""Tells a file's kind of media from its name, for choosing among a folder's files."""

import mimetypes
from pathlib import Path

from mmexport.runtime.bundle.preprocessing import KINDS, Kind

# Python's MIME table lacks these suffixes, and the system's table may be absent.
_OTHER_KINDS: dict[str, Kind] = {
    **dict.fromkeys((".avif", ".heic", ".heif", ".jfif", ".webp"), "image"),
    **dict.fromkeys((".flv", ".m2ts", ".m4v", ".mkv", ".mts", ".ts", ".wmv"), "video"),
    **dict.fromkeys((".flac", ".m4a", ".oga", ".ogg", ".opus", ".wma"), "audio"),
}
_NOT_MEDIA = (".svg", ".m3u", ".m3u8", ".pls")  # a drawing and playlists, despite their MIME types


def kind_by_name(file: Path) -> Kind | None:
    suffix = file.suffix.lower()
    named = _OTHER_KINDS.get(suffix) or mimetypes.guess_type(f"file{suffix}")[0] or ""
    kinds = (kind for kind in KINDS if named.partition("/")[0] == kind)
    return None if suffix in _NOT_MEDIA else next(kinds, None)

"""The cache folder, which keeps engines, kernels, probe results and file digests across runs."""

import hashlib
import logging
import os
from functools import lru_cache
from pathlib import Path

from platformdirs import user_cache_path

from mmexport.runtime.utils import env_flag, key_of, replacing, stamp_of, strict_stamp_of

_BLOCK = 1 << 22

logger = logging.getLogger("mmexport")


def own_cache_root() -> Path:
    return Path(os.environ.get("MMEXPORT_CACHE") or user_cache_path("mmexport")).expanduser()


def engine_cache_root() -> Path | None:
    """The folder of cached engines and of every `DiskCacheEntry`, or None if caching is off."""
    if not env_flag("TRT_CACHE_ENABLED", default=True):
        return None
    chosen = os.environ.get("TRT_CACHE_PATH")
    return (Path(chosen).expanduser() if chosen else own_cache_root() / "tensorrt").absolute()


class DiskCacheEntry:
    """One cached file. It only saves time, so a disabled or unwritable cache is no error."""

    def __init__(self, kind: str, *parts: object) -> None:
        root = engine_cache_root()
        self._path = root and root / kind / key_of(*parts)

    def read(self, only_own: bool = False) -> bytes:
        """The cached bytes, which are empty on a miss.

        `only_own` is for code. In a shared cache, it passes over what another user wrote.
        """
        if self._path is None:
            return b""
        try:
            with self._path.open("rb") as file:
                is_foreign = only_own and os.fstat(file.fileno()).st_uid != os.getuid()
                return b"" if is_foreign else file.read()
        except OSError:
            return b""

    def write(self, content: bytes) -> None:
        if self._path is None:
            return
        try:
            with replacing(self._path) as partial:
                partial.write_bytes(content)
        except OSError as error:
            logger.debug("cannot write to the cache: %s", error)


def digest_of(path: Path, afresh: bool = False) -> str:
    """A file's SHA-256. Unless `afresh`, a large file is hashed again only after it changes."""
    if path.stat().st_size <= _BLOCK:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    if afresh:
        _remembered.cache_clear()
        return _read(path, stamp_of(path))
    return _remembered(path, stamp_of(path))


def digest_of_input(path: Path) -> str:
    """The SHA-256 of a user's file, which a copy may have replaced under the same size and time."""
    is_small = path.stat().st_size <= _BLOCK
    return digest_of(path) if is_small else _remembered(path, strict_stamp_of(path))


def matches_digest(path: Path, digest: str) -> bool:
    """Whether a file has this digest.

    A mismatch is hashed again: a good copy over a damaged file may keep its inode, size and time.
    """
    return path.is_file() and (digest_of(path) == digest or digest_of(path, afresh=True) == digest)


@lru_cache  # with the disk cache off, a load would otherwise hash its weights several times
def _remembered(path: Path, stamp: tuple[int, ...]) -> str:
    known = DiskCacheEntry("digests", stamp).read()
    return known.decode() if len(known) == 2 * hashlib.sha256().digest_size else _read(path, stamp)


def _read(path: Path, stamp: tuple[int, ...]) -> str:
    memo = DiskCacheEntry("digests", stamp)
    digest, block = hashlib.sha256(), memoryview(bytearray(_BLOCK))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(block):
            digest.update(block[:count])
    memo.write(digest.hexdigest().encode())
    return digest.hexdigest()

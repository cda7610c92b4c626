"""The public way to run a bundle."""

import os
from collections.abc import Generator

from typing_extensions import Unpack

from mmexport.runtime.bundle import Bundle
from mmexport.runtime.messages import Messages
from mmexport.runtime.model import choose_target, load_model
from mmexport.runtime.request import Request, Result
from mmexport.runtime.sampling import Settings, override

__all__ = ["Pipeline", "Result"]


class Pipeline:
    """Answers chat messages with a bundle. Threads may share one."""

    def __init__(self, bundle: str | os.PathLike[str], *, target: str | None = None) -> None:
        opened = Bundle.open(bundle)
        self._target = choose_target(opened, target)
        self._model = load_model(opened, self._target)

    @property
    def target(self) -> str:
        """The target that is running."""
        return str(self._target)

    def generate(self, messages: Messages, **settings: Unpack[Settings]) -> Result:
        """The whole answer."""
        return self._model.complete(self._request(messages, settings))

    def stream(
        self, messages: Messages, **settings: Unpack[Settings]
    ) -> Generator[str, None, None]:
        """The answer in pieces of whole characters. Closing the generator stops the work."""
        return self._model.stream(self._request(messages, settings))

    def _request(self, messages: Messages, settings: Settings) -> Request:
        return self._model.request(messages, override(self._model.manifest.sampling, settings))

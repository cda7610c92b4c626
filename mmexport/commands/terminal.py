"""Reading lines and printing answers for `chat`, in a terminal or through pipes."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from mmexport.commands.options import printable
from mmexport.runtime.bundle.preprocessing import KINDS
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.result import Delta


def note(text: str, end: str = "\n") -> None:
    """Print what is not the answer: on stderr, and dimmed in a terminal."""
    is_styled = sys.stderr.isatty() and os.environ.get("TERM", "dumb") != "dumb"
    style = "\x1b[2m{}\x1b[0m" if is_styled and not os.environ.get("NO_COLOR") else "{}"
    print(style.format(printable(text)), end=end, file=sys.stderr, flush=True)


class AnswerPrinter:
    """Streams one answer to stdout, after any reasoning on stderr."""

    def __init__(self) -> None:
        self.has_text = self._is_reasoning = False

    def __call__(self, delta: Delta) -> None:
        if delta.reasoning:
            self._is_reasoning = True
            note(delta.reasoning, end="")
        if text := delta.text if self.has_text else delta.text.removeprefix(" "):
            self._end_reasoning()
            self.has_text = True
            print(printable(text), end="", flush=True)

    def end(self) -> None:
        self._end_reasoning()
        if self.has_text:
            print(flush=True)

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            note("\n")


def paths_in(text: str) -> list[Path]:
    """One path as it is typed, or else several as a shell would split them, or a terminal drops."""
    if os.path.lexists(whole := os.path.expanduser(text)):  # noqa: PTH111
        return [Path(whole)]
    try:
        words = shlex.split(text, posix=os.name == "posix")
    except ValueError as error:
        raise MMExportError(f"there is no file {text:.300}, and its quotes do not pair") from error
    return [Path(os.path.expanduser(word.strip('"'))) for word in words]  # noqa: PTH111


class _Completer(Completer):
    """Completes a command, and the file names after one that attaches."""

    def __init__(self, commands: Sequence[str]) -> None:
        self._commands, self._paths = commands, PathCompleter(expanduser=True)

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        first, space, rest = document.text_before_cursor.partition(" ")
        if first.startswith("/") and not space:
            matching = (each for each in self._commands if each.startswith(first))
            yield from (Completion(each, -len(first)) for each in matching)
        elif first in (f"/{kind}" for kind in KINDS):
            whole = list(self._paths.get_completions(Document(rest), event))
            yield from whole or self._paths.get_completions(
                Document(rest.rpartition(" ")[2]), event
            )


def line_editor(commands: Sequence[str]) -> Callable[[str], str]:
    """An `input` with editing, completion, and a history that is never written to disk."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    session: PromptSession[str] = PromptSession(
        completer=_Completer(commands),
        complete_while_typing=False,
        reserve_space_for_menu=4,
        key_bindings=keys,
        output=create_output(always_prefer_tty=True),  # stdout may be a file of the answers
    )
    return session.prompt


def piped_line(_prompt: str) -> str:
    """An `input` that prints no prompt."""
    if not (line := sys.stdin.buffer.readline()):
        raise EOFError
    try:
        return line.decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError as error:
        raise MMExportError(f"the input is not UTF-8 ({error.reason}): save it as that") from error

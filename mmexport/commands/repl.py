"""The loop of `chat`: read a line, then obey it as a command or answer it."""

import re
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from mmexport.commands.conversation import Conversation
from mmexport.commands.options import printable
from mmexport.commands.terminal import AnswerPrinter, line_editor, note, paths_in, piped_line
from mmexport.runtime.bundle.preprocessing import KINDS, Kind
from mmexport.runtime.errors import CancelledError, ContextLengthError, MMExportError
from mmexport.runtime.result import Result

_COMMAND = re.compile(r"/([a-z]+)(?:\s+(.*?))?\s*", re.DOTALL)
_PAGES = re.compile(r"\s+--pages(?:=|\s+|$)")
_ATTACHING = {
    "image": "Attach images or PDFs to the next message. Add --pages 1-3,7 for some pages.",
    "video": "Attach videos to the next message.",
    "audio": "Attach recordings. An empty message then transcribes them.",
}
_OTHERS = {
    "detach": "Drop the attachments that have not been sent.",
    "undo": "Forget the last message and its answer.",
    "clear": "Start a new conversation.",
    "help": "Show this list.",
    "exit": "Leave, as Ctrl-D does.",
}
_KEYS = "Ctrl-C stops an answer. Alt-Enter starts a new line. Tab completes, and Up recalls."


class Repl:
    def __init__(self, conversation: Conversation, shows_stats: bool) -> None:
        self._conversation, self._attachments = conversation, conversation.attachments
        self._shows_stats, self._is_interactive = shows_stats, sys.stdin.isatty()
        self._kinds = conversation.model.manifest.media.kinds

    def run(self) -> None:
        """A person may correct a mistake, but a script would go on without its file, so it ends."""
        read: Callable[[str], str] = piped_line
        if self._is_interactive:
            read = line_editor([f"/{name}" for name in (*self._kinds, *_OTHERS)])
            note(f"Type a message, or /{self._kinds[0]} FILE to attach one. /help shows more.")
        while True:
            try:
                self._obey(read(self._prompt()))
            except EOFError:
                return
            except KeyboardInterrupt:
                if not self._is_interactive:
                    raise
                note("Ctrl-D or /exit leaves.")
            except MMExportError as error:
                message = printable(str(error))
                if not self._is_interactive:
                    raise MMExportError(message) from error
                print(f"error: {message}", file=sys.stderr)

    def _prompt(self) -> str:
        names = self._attachments.names
        listed = ", ".join(names) if len(names) <= 2 else f"{len(names)} files"
        return f"[{printable(listed):.60}] > " if names else "> "

    def _remedy_for(self, error: MMExportError) -> str:
        commands = ["/detach"] * bool(self._attachments.names)
        commands += ["/undo", "/clear"] * bool(self._conversation.turns)
        if commands and isinstance(error, ContextLengthError):
            return f". To make room, use {' or '.join(commands)}"
        is_unreadable = commands and str(error).startswith("cannot read")
        return f". To drop that file, use {' or '.join(commands)}" if is_unreadable else ""

    def _obey(self, line: str) -> None:
        if command := _COMMAND.fullmatch(line):
            self._command(command[1], command[2])
        elif line.strip() or self._attachments.names:
            self._answer(line.strip())

    def _command(self, name: str, argument: str | None) -> None:
        if kind := next((each for each in KINDS if each == name), None):
            self._attach(kind, argument)
        elif name not in (*_OTHERS, "quit"):
            raise MMExportError(
                f"there is no command /{name:.40}: see /help, or begin with a space to send it"
            )
        elif argument:
            raise MMExportError(f"/{name} takes nothing after it")
        elif name == "detach":
            self._attachments.clear()
        elif name == "undo":
            self._conversation.undo()
            note("The last message and its answer are forgotten.")
        elif name == "clear":
            self._conversation.clear()
            note("This is a new conversation.")
        elif name == "help":
            usage = {f"{each} FILE...": _ATTACHING[each] for each in self._kinds} | _OTHERS
            note("\n".join([*(f"/{each:15}{text}" for each, text in usage.items()), _KEYS]))
        else:
            raise EOFError

    def _attach(self, kind: Kind, argument: str | None) -> None:
        if kind not in self._kinds:
            usable = " or ".join(f"/{each}" for each in self._kinds)
            raise MMExportError(f"this model takes no {kind}: use {usable}")
        if not argument:
            raise MMExportError(f"/{kind} needs a file, as in /{kind} FILE")
        names, *pages = _PAGES.split(argument, maxsplit=1)
        if names.startswith("--"):
            raise MMExportError(f"the files come first, as in /{kind} FILE --pages 2")
        self._conversation.attach(kind, paths_in(names), next(iter(pages), None))

    def _answer(self, text: str) -> None:
        printer, turns = AnswerPrinter(), len(self._conversation.turns)
        try:
            result = self._ask(text, printer)
        except CancelledError:
            result = None
        except MMExportError as error:
            raise MMExportError(f"{error}{self._remedy_for(error)}") from error
        finally:
            printer.end()
        if result is None:
            if not self._is_interactive:
                raise KeyboardInterrupt
            is_kept = len(self._conversation.turns) > turns
            note(
                "Stopped." if is_kept else "Stopped. That message is left out of the conversation."
            )
            return
        if result.finish_reason == "length":
            note("The answer was cut off by --max-new-tokens or the bundle's --max-context.")
        if not printer.has_text:
            note("The answer has no text, so that message is left out of the conversation.")
        if self._shows_stats:
            note(
                f"{result.prompt_tokens:,} prompt tokens ({result.cached_tokens:,} cached), first "
                f"token in {result.first_token_seconds:.2f} s, {len(result.token_ids):,} tokens at "
                f"{result.decode_tokens_per_second:.0f} a second"
            )

    def _ask(self, text: str, printer: AnswerPrinter) -> Result:
        """Ctrl-C only cancels. As an exception, it could leave the turns half updated."""
        ticket = self._conversation.model.admission.unadmitted()
        with ThreadPoolExecutor(1) as thread:
            usual = signal.signal(signal.SIGINT, lambda *_: ticket.cancel())
            try:
                return thread.submit(self._conversation.ask, text, ticket, printer).result()
            finally:
                ticket.cancel()  # after SIGTERM, the pool would otherwise wait for the whole answer
                signal.signal(signal.SIGINT, usual)

"""`mmexport chat`, typed into through a real pseudo-terminal, and fed through a pipe."""

import os
import pty
import re
import select
import shutil
import subprocess
import sys
import termios
import unicodedata
from contextlib import closing

import pytest
from typer.testing import CliRunner

from mmexport import MMExportError, Pipeline, cli
from mmexport.commands.terminal import AnswerPrinter, paths_in
from mmexport.runtime.result import Delta
from tests import ROOT
from tests.helpers import source_model
from tests.helpers.media_files import write_audio, write_video
from tests.helpers.servers import wait_until
from tests.helpers.support import CAT, ROCKET, ask, mmexport, pan, photo, say, speech

TOKENS = 12
CTRL_A, CTRL_C, CTRL_D, CTRL_U, LEFT, UP = "\x01", "\x03", "\x04", "\x15", "\x1b[D", "\x1b[A"
# While the file `hold` is there, the step that it numbers lasts until its request is cancelled.
PROGRAM = """
import fcntl, pathlib, termios, time
from mmexport import cli
from mmexport.runtime.executor.request import Request

def held(request, *arguments, advance=Request.advance, hold=pathlib.Path("hold")):
    if hold.exists() and hold.read_text() == str(len(request.token_ids)):
        hold.unlink()
        while not request.group.is_cancelled:
            time.sleep(0.01)
        if not request.token_ids:
            return
    advance(request, *arguments)

Request.advance = held
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
cli.main()
"""


class Terminal:
    # The line editor turns bracketed paste on for each prompt, and off when a line is entered.
    PROMPTED, ENTERED = "\x1b[?2004h", "\x1b[?2004l"

    def __init__(self, folder, *arguments):
        self._folder, (self._ours, theirs) = folder, pty.openpty()
        termios.tcsetwinsize(theirs, (50, 200))
        self.process = subprocess.Popen(
            [sys.executable, "-c", PROGRAM, "chat", *map(str, arguments)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
            cwd=folder,
            env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
            start_new_session=True,
        )
        os.close(theirs)
        self._unread = b""

    def until(self, text):
        while text.encode() not in self._unread:
            assert select.select([self._ours], [], [], 120)[0], self._unread
            self._unread += os.read(self._ours, 1 << 16)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()

    def press(self, keys):
        os.write(self._ours, keys.encode())

    def reply(self):
        """What is printed between a line and the next prompt, without styles and an echoed ^C."""
        self.until(self.ENTERED)
        shown = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]|\r|\^C", "", self.until(self.PROMPTED))
        return shown.removesuffix("\n")

    def enter(self, keys):
        self.press(keys + "\r")
        return self.reply()

    def interrupt(self, keys, after_tokens):
        (hold := self._folder / "hold").write_text(str(after_tokens))
        self.press(keys + "\r")
        wait_until(lambda: not hold.exists())
        self.press(CTRL_C)
        return self.reply()

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)


@pytest.fixture
def answer(checkpoint):
    def by_transformers(messages, tokens=TOKENS):
        result = source_model.answer(checkpoint("qwen2_vl"), messages, tokens)
        text = source_model.text_of(checkpoint("qwen2_vl"), result.token_ids)
        return text.removeprefix(" "), len(result.prompt_ids)

    return by_transformers


def shown(text):
    def is_control(character):
        return unicodedata.category(character) == "Cc" and character not in "\t\n"

    return "".join(f"\\x{ord(each):02x}" if is_control(each) else each for each in text)


def counts(reply):
    """The prompt's tokens, and how many of them were cached."""
    return tuple(map(int, re.search(r"(\d+) prompt tokens \((\d+) cached", reply).groups()))


@pytest.mark.slow
def test_a_conversation_in_a_terminal(bundle, answer, tmp_path):
    shutil.copy(CAT, tmp_path / "the cat's photo.png")
    options = "--target", "cpu", "--max-new-tokens", TOKENS, "--stats"
    with closing(Terminal(tmp_path, bundle("qwen2_vl").folder, *options)) as terminal:
        assert "/image FILE" in terminal.until(terminal.PROMPTED)
        assert terminal.enter("/image absent.png").startswith("error: cannot read image absent.png")
        terminal.press("/image the c\t")
        terminal.until("photo.png")
        assert terminal.enter("") == ""
        terminal.until("[the cat's photo.png] >")

        # Stopped before any text, the message is left out, and its image is still attached.
        assert "left out of the conversation" in terminal.interrupt("Anything", after_tokens=0)
        turns = ask("What is this?", photo(CAT))
        reply = terminal.enter(f"junk{CTRL_U}is ths?{LEFT * 2}i{CTRL_A}What ")
        text, first_length = answer(turns)
        assert reply.startswith(f"{shown(text)}\nThe answer was cut off")
        assert counts(reply)[0] == first_length

        # Stopped later, what was written stays. Bytes that may begin a character were held back.
        turns += [say(text), *ask("Why\nso?")]
        reply, (start, _) = terminal.interrupt("Why\x1b\rso?", after_tokens=7), answer(turns, 8)
        start = start.rstrip("\N{REPLACEMENT CHARACTER}")
        assert reply == f"{shown(start)}\nStopped."

        terminal.press(f"half a line{CTRL_C}")
        assert terminal.reply() == "Ctrl-D or /exit leaves."
        second_length = answer(turns)[1]
        turns += [say(start), *ask("Go on.")]
        reply, (text, length) = terminal.enter("Go on."), answer(turns)
        assert reply.startswith(f"{shown(text)}\n")
        assert length == counts(reply)[0] > counts(reply)[1] >= second_length // 16 * 16

        assert "To make room, use /undo or /clear" in terminal.enter(
            f"\x1b[200~{'~' * 700}\x1b[201~"
        )
        terminal.enter("/undo")
        assert terminal.enter("Go on.").startswith(f"{shown(text)}\n")
        terminal.enter("/clear")
        terminal.press(UP)
        terminal.until("/clear")
        assert terminal.enter(UP).startswith(f"{shown(answer(ask('Go on.'))[0])}\n")
        terminal.press(CTRL_D)
        assert terminal.process.wait(120) == 0


def piped(bundle, lines, *options):
    arguments = ["chat", bundle.folder, "--target", "cpu", "--max-new-tokens", TOKENS, *options]
    return CliRunner().invoke(cli.app, [*map(str, arguments)], lines, catch_exceptions=False)


def test_through_a_pipe_stdout_holds_only_the_answers(bundle, answer, tmp_path):
    clip = write_video(tmp_path / "a clip.mkv", pan(4, (56, 56)))
    lines = f"\ufeffWhat <|im_end é?\r\n\n/image {CAT}\n/detach\n/video '{clip}'\n /help\n/exit\nNo"
    result = piped(
        bundle("qwen2_vl"), lines, "--image", ROCKET, "--system", "Be brief.", "--fps", 10
    )
    turns = [say("Be brief.", "system"), *ask("What <|im_end é?", photo(ROCKET))]
    first, _ = answer(turns)
    second, _ = answer([*turns, say(first), *ask("/help", {"video": list(pan(4, (56, 56)))})])
    assert result.stdout == f"{shown(first)}\n{shown(second)}\n"


@pytest.mark.parametrize("suffix", ["tiff", "PDF"])
def test_only_the_chosen_pages_are_attached(bundle, tmp_path, suffix):
    cat, rocket = (photo(each, (112, 84)) for each in (CAT, ROCKET))
    cat.save(both := tmp_path / f"two pages.{suffix}", save_all=True, append_images=[rocket])
    rocket.save(second := tmp_path / f"second.{suffix}")
    built, lines = bundle("qwen2_vl"), "Which?\nWhy?"
    expected = piped(built, lines, "--image", second).stdout
    assert piped(built, lines, "--image", both, "--pages", 2).stdout == expected
    assert piped(built, f"/image {both} --pages 2\n{lines}").stdout == expected
    assert piped(built, f"/image {both} --pages 1\n{lines}").stdout != expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("/image \x1b[2Jabsent.png", r"cannot read image \\x1b\[2Jabsent.png: No such file"),
        ("/image it's absent", "there is no file it's absent"),
        ("/image", "/image needs a file"),
        (f"/audio {CAT}", "this model takes no audio: use /image or /video"),
        (f"/image {CAT}\n", "the attachments need a question"),
        ("/video a.mp4 --pages 2", "--pages is for a PDF or a TIFF"),
        ("/image --pages 2 a.pdf", "the files come first"),
        ("/imag a.png", "there is no command /imag"),
        ("/clear all", "/clear takes nothing after it"),
        ("/undo", "there is nothing to undo"),
        ("caf\udce9", "the input is not UTF-8"),
    ],
)
def test_a_mistake_ends_a_piped_conversation(bundle, line, message):
    with pytest.raises(MMExportError, match=message):
        piped(bundle("qwen2_vl"), f"{line}\nHello".encode(errors="surrogateescape"))


def test_a_file_that_was_never_attached_need_not_be_dropped(bundle):
    with pytest.raises(MMExportError, match=r"absent\.png: No such file") as caught:
        piped(bundle("qwen2_vl"), f"/image {CAT}\n/image absent.png\n".encode())
    assert "/detach" not in str(caught.value)


def test_a_model_that_cannot_think_says_so_before_any_message(bundle):
    with pytest.raises(MMExportError, match=r"--thinking.* no switch for reasoning"):
        piped(bundle("qwen2_vl"), b"", "--thinking")


@pytest.mark.slow
def test_no_escape_sequence_in_a_files_name_reaches_the_terminal():
    assert r"x\x1b[2J.png" in mmexport("chat", "none", "--image", "x\x1b[2J.png").stderr


@pytest.mark.slow
def test_an_empty_message_transcribes_each_recording_alone(bundle, tmp_path):
    path, built = write_audio(tmp_path / "a.wav", speech(2), 16000, "pcm_f32le"), bundle("glm_asr")
    text = Pipeline(built.folder, target="cpu").transcribe(path, max_new_tokens=TOKENS).text
    assert (
        piped(built, f"/audio {path}\n\n\n" * 2).stdout == f"{shown(text.removeprefix(' '))}\n" * 2
    )


def test_reasoning_goes_to_stderr_and_no_escape_sequence_reaches_the_terminal(capsys):
    printer = AnswerPrinter()
    for text, reasoning in (("", "Hm\x1b]0;x\x07"), (" A\tb\r\n", ""), (" \x9b2J\x08犬", "")):
        printer(Delta(text, None, 0, reasoning))
    printer.end()
    assert capsys.readouterr() == ("A\tb\\x0d\n \\x9b2J\\x08犬\n", "Hm\\x1b]0;x\\x07\n\n")


def test_paths_are_read_as_they_are_typed_or_dropped(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (odd := tmp_path / "it's a.png").touch()
    for text in (str(odd), "~/it's a.png", f'"{odd}"', rf"{tmp_path}/it\'s\ a.png"):
        assert paths_in(text) == [odd]
    assert [each.name for each in paths_in("a.png 'b c.PDF'")] == ["a.png", "b c.PDF"]


@pytest.mark.slow
def test_the_manuals_script_writes_the_source_models_answers(bundle, answer, tmp_path):
    (line,) = re.findall(r"^printf .*", (ROOT / "docs" / "chat.md").read_text(), re.MULTILINE)
    (tmp_path / "smolvlm").symlink_to(bundle("qwen2_vl").folder)
    shutil.copy(CAT, tmp_path / "cat.png")
    command = f'mmexport() {{ "$0" -m mmexport "$@" --max-new-tokens {TOKENS}; }}; {line}'
    subprocess.run(["sh", "-c", command, sys.executable], cwd=tmp_path, check=True)
    first, _ = answer(turns := ask("What is this?", photo(CAT)))
    second, _ = answer([*turns, say(first), *ask("What colour is it?")])
    assert (tmp_path / "answers.txt").read_text("utf-8") == f"{shown(first)}\n{shown(second)}\n"

"""Writes a transcript's segments as SubRip (`srt`) or WebVTT (`vtt`) subtitles."""

import html
from collections.abc import Iterable

SUBTITLES = ("srt", "vtt")


def subtitles(segments: Iterable[tuple[float, float, str]], kind: str) -> str:
    """Each segment is a start and an end, in seconds, and a text."""

    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
        text = f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
        return text.replace(".", ",") if kind == "srt" else text

    cues = ["WEBVTT\n"] if kind == "vtt" else []
    spoken = (segment for segment in segments if segment[2].strip())
    for number, (start, end, words) in enumerate(spoken, 1):
        text = " ".join(words.split())  # a blank line would end the cue
        text = html.escape(text, quote=False) if kind == "vtt" else text
        cues.append(f"{number}\n{clock(start)} --> {clock(end)}\n{text}\n")
    return "\n".join(cues)

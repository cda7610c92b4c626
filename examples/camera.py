"""Asks one question, again and again, about the newest frame of a camera or a video file.

python camera.py BUNDLE --source 0 --prompt "Is anyone at the door?"

A model is slower than a camera, so frames that arrive during an answer are dropped, all but the
newest. If the scene changes meanwhile, the request is cancelled and starts again on the new scene.
"""

import argparse
import sys
import threading
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from mmexport import CancelledError, CancelToken, MMExportError, Pipeline, RequestTimeoutError

PROMPT = "Describe the scene in one sentence."


@dataclass(frozen=True)
class Frame:
    number: int
    taken_at: float
    bgr: np.ndarray  # OpenCV's channel order
    thumbnail: np.ndarray


def read_frames(source):
    """Yields a camera's frames, or a video file's at the speed at which it would play."""
    if source.isdecimal():
        capture = cv2.VideoCapture(int(source))
    else:
        capture = cv2.VideoCapture(source, cv2.CAP_GSTREAMER if " ! " in source else cv2.CAP_ANY)
    has_length = capture.get(cv2.CAP_PROP_FRAME_COUNT) > 0  # as a film behind a URL has
    is_file = not source.isdecimal() and (has_length or Path(source).is_file())
    fps = capture.get(cv2.CAP_PROP_FPS) or 25
    started, count = time.monotonic(), 0
    try:
        while (frame := capture.read()[1]) is not None:
            if is_file:
                # A bare H.264 stream has no times.
                due = started + (capture.get(cv2.CAP_PROP_POS_MSEC) / 1000 or count / fps)
                time.sleep(max(due - time.monotonic(), 0))
            count += 1
            yield frame
    finally:
        capture.release()
    if not count:
        raise OSError(
            f"OpenCV reads no frame from {source}: give a camera's number or a video file"
        )
    if not is_file:
        raise OSError(f"the camera {source} stopped after {count:,} frames")


class Camera:
    """Reads frames on a thread and keeps only the newest. Unread, they would queue in OpenCV."""

    def __init__(self, frames, change):
        """`change` is the mean difference between two frames, from 0 to 1, that is a new scene."""
        self._change, self._changed = change, threading.Condition()
        self._newest = self._watched = self._error = None
        self._has_ended = False
        self._thread = threading.Thread(target=self._read, args=[frames], daemon=True)
        self._thread.start()

    def take(self, cancel=None):
        """Waits for a frame, or gives None at the end. A new scene after it cancels `cancel`."""
        with self._changed:
            self._changed.wait_for(lambda: self._newest or self._has_ended)
            frame, self._newest = self._newest, None
            self._watched = (frame.thumbnail, cancel) if frame and cancel else None
        if not frame and self._error:
            raise self._error
        return frame

    def close(self):
        self._has_ended = True
        self._thread.join(5)  # a camera that hangs must not keep the program from ending

    def _read(self, frames):
        try:
            with closing(frames):
                for number, bgr in enumerate(frames):
                    if self._has_ended:
                        break
                    small = cv2.resize(bgr, (32, 32), interpolation=cv2.INTER_AREA)
                    self._offer(Frame(number, time.monotonic(), bgr, small / 255))
        except Exception as error:
            self._error = error
        with self._changed:
            self._has_ended = True
            self._changed.notify()

    def _offer(self, frame):
        with self._changed:
            self._newest = frame
            if self._watched:
                thumbnail, cancel = self._watched
                if np.abs(frame.thumbnail - thumbnail).mean() > self._change:
                    cancel.cancel()
            self._changed.notify()


def watch(pipeline, camera, prompt, **settings):
    """Yields each frame that was answered, with its result."""
    cancel = CancelToken()
    while frame := camera.take(cancel):
        rgb = cv2.cvtColor(frame.bgr, cv2.COLOR_BGR2RGB)
        content = [{"type": "image", "image": rgb}, {"type": "text", "text": prompt}]
        try:
            result = pipeline.generate(
                [{"role": "user", "content": content}], cancel=cancel, **settings
            )
        except CancelledError:
            print(f"frame {frame.number}: cancelled, as the scene changed", file=sys.stderr)
            cancel = None  # the next one may finish, or constant motion would leave no answer
            continue
        except RequestTimeoutError as error:
            print(f"frame {frame.number}: {error}", file=sys.stderr)
        else:
            yield frame, result
        cancel = CancelToken()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("bundle", help="a folder that `mmexport build` wrote")
    add("--source", default="0", help="a camera's number, a video file or a GStreamer pipeline (0)")
    add("--prompt", default=PROMPT, help="the question about each frame")
    add("--max-new-tokens", type=int, default=48, help="the longest answer (48)")
    add("--timeout", type=float, help="drop a frame whose answer takes more seconds (no limit)")
    add("--change", type=float, default=0.15, help="the difference that is a new scene (0.15)")
    options = parser.parse_args(arguments)
    if not 0 <= options.change <= 1:
        parser.error(f"--change is {options.change}: give 0 to 1, where 1 never cancels")
    settings = {"max_new_tokens": options.max_new_tokens, "timeout": options.timeout}
    try:
        with (
            # No frame comes twice, so the caches would only fill memory.
            Pipeline(options.bundle, prefix_cache=0, tower_cache=0) as pipeline,
            closing(Camera(read_frames(options.source), options.change)) as camera,
        ):
            for frame, result in watch(pipeline, camera, options.prompt, **settings):
                age = time.monotonic() - frame.taken_at
                # As a literal, since a terminal would obey control characters in the text.
                print(f"frame {frame.number}, {age:.1f} s ago: {result.text.strip()!r}", flush=True)
    except (MMExportError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()

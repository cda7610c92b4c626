"""Counts a model's steps on the CPU: each tower tile, prefill chunk and decode pass is one run."""

import threading

from mmexport.runtime.backends.ort import OrtContext
from mmexport.runtime.executor.admission import Admission


class Steps:
    def __init__(self, monkeypatch):
        self.count, self._work = 0, {}
        self._cancelled, self.reached = threading.Event(), threading.Event()
        run, cancel = OrtContext.run, Admission.cancel

        def counted(own):
            self.count += 1
            self._work.pop(self.count, lambda: None)()
            run(own)

        def noted(admission, ticket):
            cancel(admission, ticket)
            self._cancelled.set()

        monkeypatch.setattr(OrtContext, "run", counted)
        monkeypatch.setattr(Admission, "cancel", noted)

    def during(self, number, work):
        """Counts from 0 again, and does `work` inside the step `number`, where the first is 1."""
        self.count, self._work = 0, {number: work}

    def hold(self, number):
        """Makes that step last until some request is cancelled."""

        def wait():
            self.reached.set()
            assert self._cancelled.wait(60)

        self._cancelled.clear()
        self.reached.clear()
        self.during(number, wait)

"""Our metrics in Triton's own endpoint."""

import threading
from collections.abc import Mapping
from typing import Any

import triton_python_backend_utils as triton

from mmexport.runtime.serving import metrics


class TritonMetrics:
    def __init__(self, labels: Mapping[str, str]) -> None:
        kinds = triton.MetricFamily
        self._families: list[Any] = []  # which must outlive their metrics
        # Triton drops the GIL to update a metric, and two updates at once crash the whole server.
        self._updating = threading.Lock()

        def family(name: str, description: str, kind: object) -> Any:
            self._families.append(kinds(f"mmexport_{name}", description, kind))
            return self._families[-1]

        requests = family(*metrics.REQUESTS, kinds.COUNTER)
        self._metrics = {
            outcome: requests.Metric({**labels, "outcome": outcome}) for outcome in metrics.OUTCOMES
        }
        for table, kind in ((metrics.COUNTERS, kinds.COUNTER), (metrics.GAUGES, kinds.GAUGE)):
            for name, text in table.items():
                self._metrics[name] = family(name, text, kind).Metric(dict(labels))
        for name, text in metrics.HISTOGRAMS.items():
            histograms = family(name, text, kinds.HISTOGRAM)
            self._metrics[name] = histograms.Metric(dict(labels), metrics.BUCKETS)

    def count_request(self, outcome: str) -> None:
        with self._updating:
            self._metrics[outcome].increment(1)

    def add(self, counter: str, amount: int) -> None:
        with self._updating:
            self._metrics[counter].increment(amount)

    def set(self, gauge: str, value: int) -> None:
        with self._updating:
            self._metrics[gauge].set(value)

    def observe(self, histogram: str, seconds: float) -> None:
        with self._updating:
            self._metrics[histogram].observe(seconds)

"""The model class that Triton's Python backend loads, with its metrics and logging."""

import json
import logging
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from mmexport.runtime import heap
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.errors import MMExportError, ModelFault
from mmexport.runtime.executor.admission import Ticket
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.media.io.sources import lift_pillows_limit
from mmexport.runtime.options import LoadOptions, parse_devices
from mmexport.runtime.serving.service import (
    BUCKETS,
    COUNTERS,
    GAUGES,
    HISTOGRAMS,
    OUTCOMES,
    REQUESTS,
    Service,
    outcome_of,
)
from mmexport.runtime.serving.triton.native_tower import NativeTower
from mmexport.runtime.serving.triton.protocol import (
    ADAPTERS,
    BUNDLE,
    CONTENTS_FILE,
    TOWER_SUFFIX,
    Arrays,
    Contents,
    answer,
)

WATCH_SECONDS = 0.02  # the polling interval: Triton must be asked whether a request was cancelled
_CODES = {"invalid": "INVALID_ARG", "rejected": "UNAVAILABLE", "cancelled": "CANCELLED"}


class TritonMetrics:
    def __init__(self, labels: Mapping[str, str]) -> None:
        kinds = triton.MetricFamily
        self._families: list[Any] = []  # families must outlive their metrics
        # Triton drops the GIL to update a metric, and two updates at once crash the whole server.
        self._updating = threading.Lock()

        def family(name: str, description: str, kind: object) -> Any:
            self._families.append(kinds(f"mmexport_{name}", description, kind))
            return self._families[-1]

        requests = family(*REQUESTS, kinds.COUNTER)
        self._metrics = {
            outcome: requests.Metric({**labels, "outcome": outcome}) for outcome in OUTCOMES
        }
        for table, kind in ((COUNTERS, kinds.COUNTER), (GAUGES, kinds.GAUGE)):
            for name, text in table.items():
                self._metrics[name] = family(name, text, kind).Metric(dict(labels))
        for name, text in HISTOGRAMS.items():
            histograms = family(name, text, kinds.HISTOGRAM)
            self._metrics[name] = histograms.Metric(dict(labels), BUCKETS)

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


class _ToTritonsLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_routine = record.levelno <= logging.INFO
        (triton.Logger.log_info if is_routine else triton.Logger.log_warn)(self.format(record))


def _load(folder: Path, args: Mapping[str, str]) -> Executor:
    given = json.loads(args["model_config"]).get("parameters", {})
    parameters = {name: each["string_value"] for name, each in given.items()}
    named: dict[str, object] = {name: parameters.get(name) for name in LoadOptions.model_fields}
    groups = parameters.get("devices", "").split() or [None]  # one for each instance, in turn
    number = int(args["model_instance_name"].rpartition("_")[2]) if len(groups) > 1 else 0
    named["adapters"] = {path.name: path for path in sorted((folder / ADAPTERS).glob("*"))}
    options = LoadOptions.of(**named | {"devices": parse_devices(groups[number % len(groups)])})
    bundle, remote_tower = Bundle.open(folder / BUNDLE), None
    if native := Contents.model_validate_json((folder / CONTENTS_FILE).read_bytes()).native_tower:
        name, version = args["model_name"] + TOWER_SUFFIX, int(args["model_version"])
        remote_tower = NativeTower(bundle, native, name, version).runner
    executor = Executor.load(bundle, options, remote_tower=remote_tower)
    executor.prepare(tower=remote_tower is None)
    return executor


class BundleModel:
    """A bundle as a decoupled Triton model: `execute` starts a thread for each request."""

    folder: Path

    def initialize(self, args: Mapping[str, str]) -> None:
        logger = logging.getLogger("mmexport")
        logger.addHandler(_ToTritonsLog())
        logger.setLevel(logging.INFO)
        lift_pillows_limit()
        heap.unmap_large_blocks()
        if np.lib.NumpyVersion(np.__version__).major > 1 and not _keeps_arrays_whole():
            raise triton.TritonModelException('this Triton needs pip install "numpy<2"')
        try:
            model = _load(self.folder, args)
        except MMExportError as error:
            raise triton.TritonModelException(str(error)) from None
        labels = {"model": args["model_name"], "version": args["model_version"]}
        self._metrics = TritonMetrics(labels | {"replica": args["model_instance_name"]})
        self._service = Service(model, self._metrics, args["model_name"])
        self._open: dict[Any, Ticket] = {}  # by response sender
        self._changed, self._is_stopping = threading.Condition(), False
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def execute(self, requests: Sequence[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            inputs = {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}
            send = partial(_send, sender, 0)
            work = partial(answer, self._service, inputs, request.parameters(), send)
            with self._changed:
                try:
                    self._open[sender] = self._service.start(
                        work, partial(self._end, sender), request.request_id()
                    )
                except MMExportError as error:
                    self._end(sender, error)
                self._changed.notify_all()

    def finalize(self) -> None:
        with self._changed:
            self._is_stopping = True
            for ticket in self._open.values():
                ticket.cancel()
            self._changed.notify_all()
        self._watcher.join()

    def _end(self, sender: Any, end: Arrays | MMExportError) -> None:
        with self._changed:  # a sender must not be asked anything after its last response
            self._open.pop(sender, None)
            self._update_gauges()
            final = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            try:
                _send(sender, final, end)
            except triton.TritonModelException as error:  # such as full shared memory
                _send(sender, final, ModelFault(f"the answer could not be sent: {error}"))

    def _watch(self) -> None:
        with self._changed:
            while self._open or not self._is_stopping:
                self._changed.wait(WATCH_SECONDS if self._open else None)
                for sender, ticket in self._open.items():
                    if not ticket.is_cancelled and sender.is_cancelled():
                        ticket.cancel()
                self._update_gauges()

    def _update_gauges(self) -> None:
        for name, value in self._service.gauges().items():
            self._metrics.set(name, value)


def _send(sender: Any, flags: int, content: Arrays | MMExportError) -> None:
    if isinstance(content, MMExportError):
        code = getattr(triton.TritonError, _CODES.get(outcome_of(content), "INTERNAL"))
        message = str(content).encode(errors="backslashreplace").decode()
        response = triton.InferenceResponse(error=triton.TritonError(message, code))
    else:
        response = triton.InferenceResponse([triton.Tensor(*each) for each in content.items()])
    sender.send(response, flags)


def _keeps_arrays_whole() -> bool:
    """Whether Triton reads numpy 2's arrays correctly. Older servers silently misread them."""
    values = np.array([1.5, 2.5], np.float32)
    theirs = triton.Tensor.from_dlpack("test", triton.Tensor("test", values).to_dlpack())
    return bool(np.array_equal(theirs.as_numpy(), values))

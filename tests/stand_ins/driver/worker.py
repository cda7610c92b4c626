"""Runs bundles on the real CUDA provider, and prints what it did. No result means anything."""

import gc
import json
import logging
import sys
from collections import defaultdict
from logging.handlers import BufferingHandler

import onnxruntime

from mmexport.runtime.backends.selection import Backends, Placement
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.enums import Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.inputs.messages import read_messages
from mmexport.runtime.runners.component import ComponentRunner
from mmexport.runtime.runners.probe import load_probe, run_probe
from tests.stand_ins.cuda_runtime import CudaDriver, Device
from tests.stand_ins.driver.bindings import Bindings

CUDA = Bindings()
REAL_SESSION = onnxruntime.InferenceSession


def record_placement(report):
    """The kinds of node that each graph leaves to the CPU. ONNX Runtime 1.23 does not tell."""

    def session(model, options, **settings):
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        opened = REAL_SESSION(model, options, **settings)
        parts = getattr(opened, "get_provider_graph_assignment_info", list)()
        on_cpu = (part for part in parts if part.ep_name == "CPUExecutionProvider")
        report["on_cpu"] += [node.op_type for part in on_cpu for node in part.get_nodes()]
        return opened

    onnxruntime.InferenceSession = session


def log_probe(bundle, component, backend, report):
    """The probe's first call, when it runs a second time."""
    runner = ComponentRunner(bundle, component, [backend])
    binding = next(run_probe(runner, load_probe(bundle.file(component.probe))))
    with CUDA.logged(report[component.name]):
        for segment in binding.segments:
            segment.run()


def run_decoder(bundle, backend, report):
    """Every step is prepared as in a server. Then come a full batch of prompts, and one step."""
    model = Executor(bundle, Placement.on(backend))
    decoder, batch = model.decoder, bundle.manifest.limits.max_batch
    with CUDA.logged(report["prepare"]):
        decoder.prepare()
    with CUDA.logged(report["prompts"]):
        for text in ["~" * 400, *[""] * (batch - 1)]:
            turns = read_messages([{"role": "user", "content": text}])
            decoder.prefill(model.prompt_builder(turns), None)
    with CUDA.logged(report["step"]):
        decoder.decode([5] * batch)


def run_images(bundle, backend, report, tokens):
    """The bytes of activations that a Qwen2-VL tower holds after each image."""
    binding, held = ComponentRunner(bundle, bundle.manifest.tower, [backend]).binding("encode"), 0
    for each in tokens:
        binding.bind({"items": 1, "patches": 4 * each, "tokens": each}, {})
        before = CUDA.held.value
        binding.run({})
        report["held"].append(held := held + CUDA.held.value - before)


def run(folder, capability=89, capacity=1 << 36, tokens=(), only=None):
    """`capacity` is the GPU's bytes. `tokens` are images' sizes, and `only` names a component."""
    CUDA.capability.value, CUDA.capacity.value = capability, capacity
    bundle, report = Bundle.open(folder), defaultdict(list, error=None)
    record_placement(report)
    logging.getLogger("mmexport").handlers = [warnings := BufferingHandler(100)]
    try:
        backend = Backends().on(Target.CUDA)
        if tokens:
            run_images(bundle, backend, report, tokens)
        for component in () if tokens else bundle.manifest.components:
            if only in (None, component.name):
                log_probe(bundle, component, backend, report)
        if bundle.manifest.writes_text and only in (None, "decoder") and not tokens:
            run_decoder(bundle, backend, report)
    except MMExportError as error:
        report["error"] = str(error)
    report["warnings"] = list(dict.fromkeys(record.getMessage() for record in warnings.buffer))
    return report


def main():
    sys.modules |= {"cuda.bindings.runtime": CUDA, "cuda.bindings.driver": CudaDriver(Device())}
    reports = []
    for job in json.load(sys.stdin):
        reports.append(run(**job))
        gc.collect()
    print(json.dumps(reports))


if __name__ == "__main__":
    main()

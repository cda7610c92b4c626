"""Each checkpoint and bundle is made once, by the first test that asks for it, and is kept."""

import gc
import io
import logging
import pickle
from contextlib import nullcontext
from functools import partial
from hashlib import sha256

import onnx
import onnx_ir as ir
import pytest

from mmexport.export.build import build
from mmexport.export.options import BuildOptions, LimitOptions, QuantizationOptions
from mmexport.export.portable import trace as portable_trace
from mmexport.export.rebuild import rebuild
from mmexport.runtime.backends.ort import OrtBackend
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.enums import Precision, Scheme, Target
from tests.helpers import drafters
from tests.helpers.checkpoints import SMOLVLM
from tests.helpers.coverage import has_engines
from tests.helpers.executions import VARIANTS
from tests.helpers.families import WRITERS, short_answers, write_samples
from tests.helpers.kept import Kept
from tests.helpers.running import loaded
from tests.helpers.support import NO_SHARED, copy_of, mmexport_here, shared_reference
from tests.stand_ins.gpu import StandInGpu

# More than one prefill chunk, and not a multiple of the cache's rounding.
MAX_CONTEXT = 700
SHARED = "shared_"


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum(NO_SHARED in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(
            f"{count} tests were NOT RUN, since {NO_SHARED}. test_conformance.py still checks "
            "every family against transformers or tests/references.",
            yellow=True,
        )


@pytest.fixture(scope="session", autouse=True)
def _trace_each_block_once(kept):
    """Tracing is most of a tiny build, and many builds, in any worker, have the same blocks."""
    trace, once = portable_trace.trace, Kept(kept, "traces")

    def remembered(block, precision):
        def write(folder):
            (folder / "graph").write_bytes(ir.to_proto(trace(block, precision)).SerializeToString())

        folder = once(f"trace {sha256(pickle.dumps(block)).hexdigest()} {precision}", write)
        return ir.from_proto(onnx.GraphProto.FromString((folder / "graph").read_bytes()))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(portable_trace, "trace", remembered)
        yield


@pytest.fixture(scope="session", autouse=True)
def _waste_no_cycles():
    """The workers share the cores, so one's idle threads must not spin on the other's."""
    session_options = OrtBackend.session_options

    def without_spinning(*arguments):
        options = session_options(*arguments)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return options

    gc.freeze()  # or every collection walks all that torch and transformers imported
    gc.set_threshold(50_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OrtBackend, "session_options", without_spinning)
        yield


@pytest.fixture(scope="session")
def kept(pytestconfig):
    """A folder that all workers and all runs share. `pytest --cache-clear` empties it."""
    return pytestconfig.cache.mkdir("mmexport")


@pytest.fixture(scope="session", autouse=True)
def _own_settings(kept):
    """The engine cache goes by content, so it is kept whatever has changed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MMEXPORT_CACHE", str(kept / "cache"))
        for name in ("VIT_TRT", "TRT_CACHE_PATH", "TRT_CACHE_ENABLED"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def once(kept):
    """Makes a bundle, or anything else that depends on how bundles are built."""
    return Kept(kept, "bundles")


@pytest.fixture(scope="session")
def checkpoint(kept):
    once = Kept(kept, "checkpoints")

    def get(name):
        if name.startswith(SHARED):
            return shared_reference() / name.removeprefix(SHARED) / "checkpoint"
        return once(name, (WRITERS | drafters.WRITERS)[name])

    return get


@pytest.fixture
def source(checkpoint, tmp_path):
    """A checkpoint that a test may alter."""
    return copy_of(checkpoint("qwen2_vl"), tmp_path)


@pytest.fixture(scope="session")
def bundle(checkpoint, once):
    """By default, with every target that can be built without a GPU."""

    def get(name, precision="fp32", targets=None):
        source, key = (
            Source(model=str(checkpoint(name))),
            "-".join([name, precision, *(targets or ())]),
        )
        # The shared checkpoints' graphs are checked, and our own ones' engines too.
        engines = bool(targets) or (not name.startswith(SHARED) and has_engines(name, precision))
        key += "" if engines else "-graphs"
        if targets is None:
            targets = [
                *([] if precision == "bf16" else [Target.CPU]),
                Target.CUDA,
                Target.TENSORRT_RTX,
            ]
        limits = LimitOptions(MAX_CONTEXT, max_batch=1 if "ming_image" in name else 3)
        options = BuildOptions(targets, Precision(precision), limits, engines)
        return Bundle.open(once(key, lambda folder: build(source, folder, options, print)))

    return get


@pytest.fixture(scope="session")
def variant(bundle, once):
    """A bundle lowered again from its portable graphs. In fp16, it has engines."""

    def get(name, precision, variant, targets=None):
        original = bundle(name, precision, targets)
        if variant is None:
            return original
        key = "-".join([name, precision, variant, *(targets or ())])
        engines = bool(targets) or (precision == "fp16" and variant != "primitive-whole")
        if targets is None and "lowering" in VARIANTS[variant]:
            targets = [Target.TENSORRT_RTX]
        options = BuildOptions(targets or (), engines=engines, **VARIANTS[variant])
        return Bundle.open(once(key, lambda new: rebuild(original.folder, new, options, print)))

    return get


@pytest.fixture(scope="session")
def smolvlm(once):
    """The folder of a bundle with trained weights."""

    def write(folder):
        mmexport_here("build", SMOLVLM, "-o", folder, "--target", "cpu", "--revision", "main")

    return once("smolvlm", write)


@pytest.fixture(scope="session")
def samples(once):
    """A JSONL file of requests to calibrate a family on."""
    return lambda name: once(f"{name} samples", partial(write_samples, name)) / "requests.jsonl"


@pytest.fixture(scope="session")
def quantized(checkpoint, samples, once):
    """fp16 has every target that takes the scheme. fp32 is for `cpu`, and bf16 for `cuda`."""

    def get(name, scheme, precision="fp16"):
        wanted = QuantizationOptions(Scheme(scheme), calibration=samples(name))
        limits = LimitOptions(MAX_CONTEXT, max_batch=1 if "ming_image" in name else 3)
        every = [Target.CPU, *[Target.CUDA] * (scheme != "fp8"), Target.TENSORRT_RTX]
        targets = {"fp32": [Target.CPU], "fp16": every, "bf16": [Target.CUDA]}[precision]
        options = BuildOptions(targets, Precision(precision), limits, quantization=wanted)
        source, key = Source(model=str(checkpoint(name))), f"{name}-{scheme}-{precision}"
        with nullcontext() if precision == "fp32" else short_answers():
            return Bundle.open(once(key, lambda new: build(source, new, options, print)))

    return get


@pytest.fixture
def logged():
    """What the product has logged. pytest's own capture is off."""
    logger, handler = logging.getLogger("mmexport"), logging.StreamHandler(text := io.StringIO())
    logger.addHandler(handler)
    yield text.getvalue
    logger.removeHandler(handler)


@pytest.fixture
def stand_in_gpu(monkeypatch):
    return StandInGpu(monkeypatch)


@pytest.fixture
def load(variant, request):
    return partial(loaded, variant, stand_in=lambda: request.getfixturevalue("stand_in_gpu"))


@pytest.fixture
def unprobed(monkeypatch):
    """For a bundle whose weights were altered, which its probes would refuse as it loads."""
    monkeypatch.setattr("mmexport.runtime.executor.executor.require_probe", lambda *_: None)

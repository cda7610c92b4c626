"""Which extra fits a driver and a GPU, and what is refused where the installed one does not."""

import re
import sys

import onnxruntime
import pytest
import tomllib
from packaging.requirements import Requirement

from mmexport.diagnostics.doctor import diagnosis
from mmexport.runtime.backends import availability, cuda, extras
from mmexport.runtime.backends.availability import unusable_reason
from mmexport.runtime.enums import Target
from tests import ROOT
from tests.helpers.support import required
from tests.stand_ins import driver_library
from tests.stand_ins.driver.provider import WHEEL

pytestmark = pytest.mark.slow

GPU_TARGETS = [Target.TENSORRT, Target.TENSORRT_RTX, Target.CUDA]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

without_gpu = pytest.mark.skipif(bool(cuda.find_gpu()), reason="this machine has a GPU")


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """One that only its own library shows: the installed bindings find none."""
    return lambda *arguments, **options: monkeypatch.setattr(
        extras, "DRIVER_LIBRARY", driver_library.write(tmp_path, *arguments, **options)
    )


@pytest.fixture
def machine(stand_in_gpu, monkeypatch):
    """One whose bindings work."""

    def set_up(version, capability):
        runtime = sys.modules["cuda.bindings.runtime"]
        answer = runtime.cudaError_t.cudaSuccess, version
        monkeypatch.setattr(runtime, "cudaDriverGetVersion", lambda: answer)
        stand_in_gpu.device.compute_capability = divmod(capability, 10)

    return set_up


@pytest.fixture
def gpu_wheel(monkeypatch):
    required(WHEEL, "make test installs the wheel")
    monkeypatch.setattr(onnxruntime, "__path__", [str(WHEEL / "onnxruntime")])
    monkeypatch.setattr(onnxruntime, "cuda_version", "13.0")


@without_gpu
@pytest.mark.parametrize(
    ("version", "capability", "fitting"),
    [
        (13000, 89, "tensorrt, tensorrt-rtx, cuda"),
        (12080, 86, "tensorrt-cu12, tensorrt-rtx-cu12, cuda-cu12"),
        (13010, 90, "tensorrt, cuda"),
        (13000, 100, "tensorrt-cu12, cuda-cu12"),
        (13000, 70, "cuda-cu12"),
        (11080, 86, "none"),
    ],
)
def test_doctor_names_the_extras_before_any_is_installed(
    driver, monkeypatch, version, capability, fitting
):
    driver(version, capability)
    for module in ("cuda.bindings.runtime", "tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, module, None)
    text = "\n".join(diagnosis())
    assert f"0: Stand-in GPU, SM{capability}, with a driver for CUDA {version // 1000}." in text
    assert f"extras that fit GPU 0: {fitting}\n" in text
    hinted = re.findall(r"cannot run: .*mmexport\[(.*)\]", text)
    assert (", ".join(hinted) or "none") == fitting
    assert set(hinted) <= PROJECT["optional-dependencies"].keys()


@without_gpu
def test_a_driver_that_does_not_start_has_no_gpus(driver):
    driver(13000, 89, status=100)
    assert extras.driver_gpus() == []
    assert "no NVIDIA GPU" in unusable_reason(Target.TENSORRT_RTX)


@without_gpu
def test_a_jetson_is_sent_to_its_own_tensorrt(driver):
    driver(12060, 87)
    assert extras.fitting_extra(Target.TENSORRT) == "jetson"


@without_gpu
def test_bindings_that_are_too_new_are_told_from_a_missing_gpu(driver, monkeypatch):
    driver(12040, 86)
    monkeypatch.setattr(extras, "installed_distributions", lambda _: ["tensorrt-rtx-cu12-libs"])
    reason = unusable_reason(Target.TENSORRT_RTX)
    assert "cuda-bindings is for CUDA 13, and the driver for CUDA 12.4" in reason
    assert reason.endswith("pip install 'mmexport[tensorrt-rtx-cu12]'")


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_a_library_too_new_for_the_driver_is_refused_although_the_bindings_work(
    machine, monkeypatch, target
):
    monkeypatch.setattr(onnxruntime, "cuda_version", "13.0")
    machine(13000, 86)
    assert unusable_reason(target) is None
    machine(12080, 86)
    reason = unusable_reason(target)
    assert "is for CUDA 13, and the driver for CUDA 12.8: update the driver to R580" in reason
    assert reason.endswith(f"pip install 'mmexport[{target}-cu12]'")
    removed = re.search(r"uninstall -y (.*), then", reason)[1].split()
    assert all(("rtx" in name) == (target == Target.TENSORRT_RTX) for name in removed)


@pytest.mark.parametrize("version", [12080, 13000])
def test_libraries_for_cuda_12_run_on_either_driver(machine, monkeypatch, version):
    machine(version, 86)
    monkeypatch.setattr(onnxruntime, "cuda_version", "12.8")
    monkeypatch.setattr(extras, "installed_distributions", lambda t: [f"{t}-cu12-libs"])
    assert list(map(unusable_reason, GPU_TARGETS)) == [None] * 3


@pytest.mark.parametrize(
    ("capability", "remedy"),
    [
        *((each, None) for each in (75, 80, 86, 89, 90, 120)),
        (70, r"use --target cpu, or .*mmexport\[cuda-cu12\]'$"),
        (100, r"use --target tensorrt or cpu, or .*mmexport\[cuda-cu12\]'$"),
        (121, "use --target tensorrt or tensorrt-rtx or cpu$"),
    ],
)
def test_a_gpu_that_the_wheel_has_no_code_for_is_refused(machine, gpu_wheel, capability, remedy):
    machine(13000, capability)
    sys.modules["tensorrt"].__version__ = "11.4.0"
    reason = unusable_reason(Target.CUDA)
    if remedy is None:
        assert reason is None
    else:
        assert re.search(f"code only for SM75, SM80, SM86, SM89, SM90, SM120: {remedy}", reason)


def test_volta_needs_an_old_tensorrt(machine, monkeypatch):
    machine(12040, 70)
    monkeypatch.setattr(extras, "installed_distributions", lambda _: ["tensorrt-cu12-libs"])
    sys.modules["tensorrt"].__version__ = "10.3.0"
    assert unusable_reason(Target.TENSORRT) is None
    sys.modules["tensorrt"].__version__ = "10.5.0"
    assert "need SM75 or later: use --target cuda" in unusable_reason(Target.TENSORRT)


def test_ptx_serves_later_gpus_and_a_file_that_is_cut_short_is_no_error(tmp_path):
    entries = b"".join(
        availability.FATBIN_ENTRY.pack(kind, availability.FATBIN_ENTRY.size, 4, capability, 0)
        + b"code"
        for kind, capability in ((2, 70), (availability.PTX, 90))
    )
    whole = (
        b"text" + availability.FATBIN_MAGIC + availability.FATBIN_SIZE.pack(len(entries)) + entries
    )
    (library := tmp_path / "library").write_bytes(whole)
    unfit = [
        each for each in (60, 75, 80, 120) if availability.capabilities_if_unfit(library, each)
    ]
    assert unfit == [60, 80]
    for length in range(len(whole)):
        library.write_bytes(whole[:length])
        assert availability.capabilities_if_unfit(library, 75) == []


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("major", [12, 13])
def test_each_extra_holds_the_bindings_to_its_cuda(target, major):
    lines = PROJECT["optional-dependencies"][extras.extra_for(target, major)]
    (bindings,) = (
        each
        for each in map(Requirement, lines)
        if each.name == "cuda-bindings"
        and (not each.marker or each.marker.evaluate({"python_version": "3.12"}))
    )
    assert list(bindings.specifier.filter(["12.9", "13.9", "14.9"])) == [f"{major}.9"]

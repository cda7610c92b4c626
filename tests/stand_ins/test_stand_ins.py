"""The stand-ins offer nothing that the real bindings lack, and do catch mistakes."""

import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec

import onnxruntime
import pytest
from cuda.bindings import driver
from cuda.bindings import runtime as cudart

from mmexport.runtime.enums import Target
from mmexport.runtime.inputs.messages import read_messages
from tests.helpers.executions import Execution
from tests.helpers.support import ask
from tests.stand_ins import ort_cuda, tensorrt_runtime
from tests.stand_ins.cuda_runtime import CudaDriver, CudaRuntime

# Prints each dotted name's docstring, where pybind11 keeps signatures. A missing name fails.
DOCSTRINGS = """
import importlib, json, operator, sys
module = importlib.import_module(sys.argv[1])
print(json.dumps({name: operator.attrgetter(name)(module).__doc__ for name in sys.argv[2:]}))
"""
LINKED_FUNCTIONS = [
    *(f"create{kind}_INTERNAL" for kind in ("InferBuilder", "InferRefitter", "InferRuntime")),
    *(f"createNvOnnx{kind}_INTERNAL" for kind in ("Parser", "ParserRefitter")),
    *("getBuilderPluginRegistry", "getNvOnnxParserVersion", "getPluginRegistry"),
    "initLibNvInferPlugins",
]
EMPTY_LIBRARY = "".join(f"long {name}(void) {{ return 0; }}" for name in LINKED_FUNCTIONS).encode()
USED_BY_THE_BUILDER = [
    "LayerType.ATTENTION_INPUT",
    "IAttentionInputLayer.attention",
    "IAttention.decomposable",
]
RTX_ONLY = {
    "ICudaEngine": tensorrt_runtime.RtxEngine,
    "IExecutionContext": tensorrt_runtime.RtxContext,
    "IRuntimeConfig": tensorrt_runtime.IRuntimeConfig,
    "IRuntimeCache": tensorrt_runtime.IRuntimeCache,
}


def public_members(owner):
    members = vars(owner).items()
    return {name: member for name, member in members if name[0] != "_"}


def parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


@pytest.fixture(params=["tensorrt_rtx", "tensorrt_bindings"])
def real_docstrings(request, tmp_path):
    """TensorRT 11's bindings import against empty libraries, which is enough to read them."""
    environment = dict(os.environ)
    if request.param == "tensorrt_bindings":
        if find_spec("tensorrt_bindings") is None or shutil.which("cc") is None:
            pytest.skip("needs tensorrt-cu13-bindings and a C compiler")
        for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
            output = tmp_path / f"lib{name}.so.11"
            subprocess.run(
                ["cc", "-shared", "-xc", "-", "-o", output], input=EMPTY_LIBRARY, check=True
            )
        environment["LD_LIBRARY_PATH"] = str(tmp_path)

    def read(names):
        command = [sys.executable, "-c", DOCSTRINGS, request.param, *names]
        process = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    return read, request.param == "tensorrt_rtx"


def test_tensorrt_names_and_signatures_are_real(real_docstrings):
    trt, (read, is_rtx) = tensorrt_runtime, real_docstrings
    classes = [trt.Logger, trt.Runtime, trt.ILogger, trt.ICudaEngine, trt.IExecutionContext]
    owners = [(owner.__name__, owner) for owner in classes] + [*RTX_ONLY.items()] * is_rtx
    members = {
        f"{real}.{name}": member
        for real, owner in owners
        for name, member in public_members(owner).items()
    }
    members |= {f"{owner.__name__}.__init__": owner.__init__ for owner in classes[:2]}
    enums = [trt.DataType, trt.TensorLocation, trt.Strategy, trt.ProfilingVerbosity]
    enums += [trt.Specialization] * is_rtx
    values = [f"{kind.__name__}.{value.name}" for kind in enums for value in kind]
    docstrings = read([*members, *values, *USED_BY_THE_BUILDER])
    for name, member in members.items():
        signatures = re.findall(r"\(self: [^,)]+(.*)\) ->", docstrings[name] or "")
        overloads = [re.findall(r", (\w+): ", signature) for signature in signatures]
        if inspect.isfunction(member):
            assert parameters(member) in overloads, name
        else:
            assert not overloads, f"{name} is a method"


@pytest.mark.parametrize(("stand_in", "module"), [(CudaRuntime, cudart), (CudaDriver, driver)])
def test_cuda_names_and_signatures_are_real(stand_in, module):
    for name, member in public_members(stand_in).items():
        real = getattr(module, name)
        assert (
            parameters(member) == parameters(real) if inspect.isfunction(member) else member is real
        )


@pytest.mark.parametrize("name", ["IOBinding", "InferenceSession"])
def test_onnxruntime_names_and_signatures_are_real(name):
    for method, member in public_members(getattr(ort_cuda, name)).items():
        ours, real = parameters(member), parameters(getattr(getattr(onnxruntime, name), method))
        assert ours == real[: len(ours)]


@pytest.mark.parametrize(
    ("tensor", "offset", "message"),
    [
        ("logits", 4, "not aligned"),
        ("logits", 1 << 40, "not inside a live allocation"),
        ("present_key.0", 256, "must have the address of past_key.0"),
    ],
)
def test_the_stand_in_rejects_bad_addresses(load, tensor, offset, message):
    model = load("qwen2_vl", Execution(Target.TENSORRT_RTX, "fp16", "stand-in"))
    model.decoder.prefill(model.prompt_builder(read_messages(ask("Say."))), None)
    (segment,) = model.decoder.last_binding.segments
    (context,) = segment.contexts[0]._held

    def misbind_and_run():
        context.set_tensor_address(tensor, context._addresses[tensor] + offset)
        context.execute_async_v3(segment.backend.memory.stream)

    with pytest.raises(AssertionError, match=message):
        misbind_and_run()

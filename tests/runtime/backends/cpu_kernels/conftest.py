"""The kernels for each instruction set that this CPU has, and single nodes to run on them."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from mmexport.runtime.backends.cpu_kernels import find_kernels
from mmexport.runtime.bundle.contract import KERNELS

# The compiler's options, and what the CPU needs for them.
INSTRUCTIONS = {
    "AVX-512 VNNI": ("", {"avx512bw", "avx512_vnni"}),
    "AVX-512": ("-mno-avx512vnni", {"avx512bw"}),
    "AVX-VNNI": ("-mno-avx512f", {"avx_vnni"}),
    "AVX2": ("-march=haswell", {"avx2", "fma"}),
}


@pytest.fixture(scope="package", params=INSTRUCTIONS)
def kernels(request):
    options, needs = INSTRUCTIONS[request.param]
    if not (info := Path("/proc/cpuinfo")).exists() or not needs <= set(info.read_text().split()):
        pytest.skip(f"this CPU has no {request.param}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", f"cc {options}")
        found = find_kernels()
    assert getattr(found, "instructions", found) == request.param
    return found


@pytest.fixture
def node(kernels, tmp_path):
    """Makes a function that runs one node. It takes a list of arrays, with None for no input."""

    def make(op_type, example, attributes, weights=b"", outputs=1, types=()):
        inputs = [
            None if x is None else ir.val(f"x{n}", ir.DataType.from_numpy(x.dtype))
            for n, x in enumerate(example)
        ]
        results = [
            ir.val(f"y{n}", each) for n, each in enumerate(types or [ir.DataType.FLOAT] * outputs)
        ]
        only = ir.node(op_type, inputs, attributes, domain=KERNELS, outputs=results)
        opsets = {"": 23, KERNELS: 1}
        graph = ir.Graph(
            filter(None, inputs), results, nodes=[only], opset_imports=opsets, name="g"
        )
        model = ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 3, 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.register_custom_ops_library(kernels.path)
        (file := tmp_path / "weights").write_bytes(weights)
        with kernels.reading(file):
            session = ort.InferenceSession(model, options)

        def run(arrays=example):
            given = {
                f"x{n}": np.ascontiguousarray(x) for n, x in enumerate(arrays) if x is not None
            }
            return session.run(None, given)

        return run

    return make

"""An ONNX file as the stand-ins see it: its declared tensors, and a way to compute them."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnxruntime import InferenceSession, SessionOptions

from mmexport.export.verify.cpu_backend import widen_bf16


class Graph:
    def __init__(self, path):
        model = ir.load(path)
        self.inputs = [value.name for value in model.graph.inputs]
        self.outputs = [value.name for value in model.graph.outputs]
        values = [*model.graph.inputs, *model.graph.outputs]
        self.dtypes = {value.name: value.dtype.numpy() for value in values}
        self.shapes = {
            value.name: [axis if isinstance(axis, int) else axis.value for axis in value.shape]
            for value in values
        }
        self.aliases = {
            node.outputs[0].name: node.inputs[0].name
            for node in model.graph
            if node.op_type == "TensorScatter"
        }
        widen_bf16(model)
        options = SessionOptions()
        options.log_severity_level = 3
        folder_setting = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(folder_setting, str(Path(path).parent))
        self._session = InferenceSession(ir.to_proto(model).SerializeToString(), options)

    def compute(self, inputs):
        widened = {
            name: array.astype(np.float32) if array.dtype.name == "bfloat16" else array
            for name, array in inputs.items()
        }
        return dict(zip(self.outputs, self._session.run(self.outputs, widened), strict=True))

    def compute_into(self, arrays):
        for name, result in self.compute({name: arrays[name] for name in self.inputs}).items():
            assert result.shape == arrays[name].shape, f"{name} does not fit its buffer"
            arrays[name][...] = result

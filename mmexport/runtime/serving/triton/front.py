"""The Triton model for plain inference, which Triton does not allow on a model that streams.

It passes each request on to that model, whose name is its own without the last part, and returns
the one response. This file is copied as its `model.py`, so it imports nothing of mmexport.
"""

import json
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        self._name = args["model_name"].rpartition("_")[0]

    def execute(self, requests: Sequence[Any]) -> None:
        """Returns at once, so that requests which come together share a batch."""
        for request in requests:
            inputs = [
                triton.Tensor(each.name(), each.as_numpy().copy()) for each in request.inputs()
            ]
            passed = triton.InferenceRequest(
                model_name=self._name,
                request_id=request.request_id(),
                inputs=inputs,
                requested_output_names=[],
                parameters=json.loads(request.parameters() or "{}"),
            )
            arguments = passed, request.get_response_sender()
            threading.Thread(target=_forward, args=arguments, daemon=True).start()


def _forward(request: Any, sender: Any) -> None:
    try:
        responses = [
            each
            for each in request.exec(decoupled=True)
            if each.has_error() or each.output_tensors()
        ]
        if responses[-1].has_error():
            response = triton.InferenceResponse(error=responses[-1].error())
        elif len(responses) > 1:
            problem = "stream is set, and this model gives one response: leave it out"
            error = triton.TritonError(problem, triton.TritonError.INVALID_ARG)
            response = triton.InferenceResponse(error=error)
        else:
            tensors = responses[0].output_tensors()
            response = triton.InferenceResponse(
                [triton.Tensor(t.name(), t.as_numpy()) for t in tensors]
            )
    except Exception as failure:  # the caller must get a response, whatever went wrong
        response = triton.InferenceResponse(error=triton.TritonError(str(failure)))
    sender.send(response, triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

"""Setting up ONNX Runtime's CUDA provider: its options, and when a run must wait for the GPU."""

import logging
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import onnxruntime as ort

from mmexport.runtime.backends import ort_cuda_fit as fit
from mmexport.runtime.backends.cuda_graph import capture_or_run
from mmexport.runtime.backends.cuda_memory import CudaMemory
from mmexport.runtime.backends.interface import Work
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.choices import Target
from mmexport.runtime.components import Component, Stage, largest_sizes
from mmexport.runtime.errors import MMExportError

logger = logging.getLogger("mmexport")

# Flash, memory-efficient and unfused. From SM90 the default is cuDNN, which plans for each length.
_ATTENTION_KERNELS = 1 | 2 | 16
_HARMFUL_OPTIMIZERS = (
    "GatherToSliceFusion",  # sends the bounds of the slice through the host
    "GroupQueryAttentionFusion",  # in 1.23, aborts the process at ONNX's RotaryEmbedding
    "MatMulNBitsFusion",  # adds a bias, which CUTLASS's kernels do not take
)
_OUT_OF_MEMORY = ("Failed to allocate memory", "out of memory", "ALLOC_FAILED")


@dataclass(frozen=True)
class RunMode:
    """The defaults are the CPU provider's."""

    options: Any = None  # ONNX Runtime's RunOptions
    waits_first: bool = False
    is_capturable: bool = False


class CudaProvider:
    def __init__(self, memory: CudaMemory) -> None:
        self._memory = memory
        self.gpu = memory.cuda.describe()
        self._stream = memory.stream
        with redirect_stdout(sys.stderr):  # it prints, and stdout is for results
            ort.preload_dlls()  # finds CUDA and cuDNN where pip installs them

    def check(self, bundle: Bundle, component: Component, stage: Stage) -> None:
        """Raises if the stage cannot run here, and warns once for a component that will be slow."""
        here = component, stage, bundle.manifest.precision, self.gpu, ort.__version__
        if reason := fit.unloadable_reason(*here):
            raise MMExportError(f"the {component.name} cannot run on cuda here, because {reason}")
        reasons = "; ".join(fit.slow_reasons(*here, bundle.rebuild_command(Target.CUDA)))
        if reasons and stage.first_layer == 0 and component not in bundle.manifest.decoders[1:]:
            logger.warning("the %s will be slow on cuda: %s", component.name, reasons)

    def session_settings(self) -> dict[str, Any]:
        """The arguments of an InferenceSession."""
        settings = {
            "device_id": str(self._memory.device),
            "user_compute_stream": str(self._stream),
            "use_tf32": "0",  # which would quietly round fp32 matmuls to 10 bits
            "sdpa_kernel": str(_ATTENTION_KERNELS),
        }
        return {
            "providers": [("CUDAExecutionProvider", settings), ("CPUExecutionProvider", {})],
            "disabled_optimizers": _HARMFUL_OPTIMIZERS,
            "enable_fallback": 0,  # or it would print a banner, and load the model on the CPU
        }

    def configure(self, options: Any, component: Component) -> None:
        # A pattern asks for one more block, as large as all of the first run's tensors together.
        options.enable_mem_pattern = False
        # In the arena, weights would make it grow by powers of two.
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        if fit.needs_cutlass(component):
            options.add_session_config_entry("ep.cuda.fpa_intb_gemm", "1")
            # Its kernels are timed for these row counts as it loads, and not during a request.
            most = largest_sizes(next(iter(component.profiles.values())))["sequence"]
            rows = range((max(most, fit.decode_batch(component)) - 1).bit_length() + 1)
            counts = ",".join(str(1 << power) for power in rows)
            options.add_session_config_entry("ep.cuda.fpa_intb_profile_m", counts)

    def run_mode(self, stage: Stage, captured: bool) -> RunMode:
        """A captured step keeps addresses in its session's arena, which other runs use too.

        That is safe because they hold nothing between runs, all runs are on one stream, and the
        arena never gives memory back.
        """
        if not fit.stays_on_device(stage, ort.__version__):
            return RunMode(waits_first=True)
        options = ort.RunOptions()
        if captured:  # other runs end by waiting, which frees the host buffers that they staged
            options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        return RunMode(options, is_capturable=captured)

    def capture(self, work: Work) -> Work:
        return capture_or_run(self._memory, work)

    def explain(self, error: Exception) -> str:
        if not any(sign in str(error) for sign in _OUT_OF_MEMORY):
            return str(error)
        return (
            f"GPU {self._memory.device} is out of memory: free some, or rebuild with a lower "
            "--max-context, --max-batch or --max-image-tokens"
        )

"""The host's time for each decoded token at batch 1, with a GPU and engines that do nothing."""

import argparse
import statistics
import sys
from contextlib import contextmanager

import pytest

from benchmarks.commands import mmexport, scratch_folder
from mmexport.export.engines.builder import profile_shapes
from mmexport.runtime.backends.cuda import CUDA_MODULE
from mmexport.runtime.backends.selection import place
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.enums import Lowering, Target
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.inputs.messages import read_messages
from mmexport.runtime.result import finish
from mmexport.runtime.sampling.params import resolve_params
from tests.helpers import checkpoints
from tests.helpers.support import ask
from tests.stand_ins.cuda_runtime import CudaDriver
from tests.stand_ins.idle import IdleCuda, idle_tensorrt_rtx

RTX = Target.TENSORRT_RTX
CONTEXTS, NEW_TOKENS, RUNS = (128, 8192), 120, 25
# Qwen2-VL-2B's vocabulary, depth and heads. The width does not concern the host.
DECODER = {
    "vocab_size": 151936,
    "num_hidden_layers": 28,
    "hidden_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
}
SETTINGS = {
    "greedy": {"temperature": 0},
    "top-k 50, top-p, penalty": {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.05},
}


@contextmanager
def idle_model(bundle, cuda):
    decoder = bundle.manifest.decoder
    engines = {
        bundle.file(stage.engine.file).read_bytes(): (stage, profile_shapes(decoder, stage))
        for stage in decoder.targets[RTX]
    }
    version = decoder.targets[RTX][0].engine.builder_version
    idle = {CUDA_MODULE: cuda, "tensorrt_rtx": idle_tensorrt_rtx(cuda, engines, version)}
    idle["cuda.bindings.driver"] = CudaDriver(cuda._device)
    with pytest.MonkeyPatch.context() as patch:
        for name, module in idle.items():
            patch.setitem(sys.modules, name, module)
        yield Executor(bundle, place(bundle.manifest, RTX, RTX, [0]))


def microseconds(model, settings, context, tokens=NEW_TOKENS):
    """Everything from one token to the next: scheduler, decoder, sampler and text."""
    filler = "~" * (context - len(model.prompt_builder(read_messages(ask("")))))
    sampling = resolve_params(model.manifest.sampling, settings | {"max_new_tokens": tokens})
    result = finish(model.answer(read_messages(ask(filler)), sampling))
    assert len(result.token_ids) == tokens
    return 1e6 / result.decode_tokens_per_second


def calls_per_token(model, cuda, settings):
    totals = []
    for tokens in (NEW_TOKENS, NEW_TOKENS, NEW_TOKENS - 1):  # the first also captures
        cuda.calls.clear()
        microseconds(model, settings, CONTEXTS[0], tokens)
        totals.append(cuda.calls.total())
    return totals[1] - totals[2]


def cells_of(model, cuda, settings):
    runs = [[microseconds(model, settings, context) for context in CONTEXTS] for _ in range(RUNS)]
    cells = [f"{statistics.median(each):.0f} µs" for each in zip(*runs, strict=True)]
    return " | ".join([*cells, str(calls_per_token(model, cuda, settings))])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", help="where to put the checkpoint and its bundle meanwhile")
    with scratch_folder(parser.parse_args().scratch) as scratch:
        (scratch / "checkpoint").mkdir()
        source = checkpoints.qwen2_vl(scratch / "checkpoint", DECODER, tied=True)
        limits = ("--dtype", "fp16", "--max-context", 2 * max(CONTEXTS))
        columns = [f"context {context:,}" for context in CONTEXTS]
        print(f"| lowering | choice | {' | '.join(columns)} | CUDA calls |\n{'|---' * 5}|")
        for lowering in Lowering:
            bundle = scratch / "bundle"
            mmexport(
                "build", source, "-o", bundle, "--target", RTX, "--lowering", lowering, *limits
            )
            with idle_model(Bundle.open(bundle), cuda := IdleCuda()) as model:
                for name, settings in SETTINGS.items():
                    print(
                        f"| {lowering} | {name} | {cells_of(model, cuda, settings)} |", flush=True
                    )


if __name__ == "__main__":
    main()

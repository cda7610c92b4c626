"""What the kernels of a TensorRT-RTX 1.7 engine must show. The builder lists them without a GPU."""

import math

from mmexport.export.engines.builder import kernels_in
from mmexport.runtime.disk_cache import DiskCacheEntry
from mmexport.runtime.enums import Lowering, Target

RTX = Target.TENSORRT_RTX
QUANTISED = {"Int4", "Int8", "FP8", "FP4E2M1"}


def kernels_by_profile(component, index=0):
    stage = component.targets[RTX][index]
    kernels = kernels_in(DiskCacheEntry("layers", stage.engine.key).read().decode())
    assert kernels
    names = enumerate(component.profiles_of(stage))
    return {name: [each for each in kernels if each.profile == number] for number, name in names}


def window_copies(kernel):
    return kernel.name.startswith(("__myl_Slic_", "__myl_TranSlic_")) and any(
        len(output.shape) == 4 for output in kernel.operands("Outputs")
    )


def restored_weights(kernel):
    """Its outputs that are as large as a quantised matrix that it reads, whatever the input."""
    matrices = [each for each in kernel.operands("Constants") if each.dtype in QUANTISED]
    # The builder takes a single block for scales by channel. No published matrix is so narrow.
    sizes = {math.prod(m.shape) for m in matrices if (m.dtype, m.shape[-2:-1]) != ("Int4", (64,))}
    return [output for output in kernel.operands("Outputs") if math.prod(output.shape) in sizes]


def check_any(component):
    for index, stage in enumerate(component.targets[RTX]):
        for name, kernels in kernels_by_profile(component, index).items():
            attending = stage.layer_count - len(stage.state_ports) // 2
            assert sum(each.is_fused_attention for each in kernels) == attending, name
            assert not [each.name for each in kernels if restored_weights(each)], name
            assert not any(each.kind == "cjmp" for each in kernels), "it cannot be captured"
            assert all("StreamId: 0," in each.line for each in kernels), "it has other streams"


def check_states(stage, by_profile):
    """One kernel writes each recurrent state in place, and a step has none of prefill's chunks."""
    states = [port.name for port in stage.outputs if port.is_state]
    assert len(states) == len(stage.state_ports) // 2
    for name, kernels in by_profile.items():
        written = [o.name.partition(" ")[0] for k in kernels for o in k.operands("Outputs")]
        assert sorted(filter(states.__contains__, written)) == sorted(states), name
        if name.startswith("decode"):
            assert len(kernels) < 30 * (stage.layer_count + 1), name


def check_decoder(decoder):
    """Only an update in place writes all of the cache's rows, and attention reads a window."""
    check_any(decoder)
    rows = decoder.profiles["prefill"]["context"].max
    for index, stage in enumerate(decoder.targets[RTX]):
        if stage.state_ports and stage.lowering == Lowering.NATIVE:
            check_states(stage, kernels_by_profile(decoder, index))
        if not stage.cache_ports:
            continue
        _, heads, _, dim = stage.cache_ports[0].shape
        for name, kernels in kernels_by_profile(decoder, index).items():
            written = [
                (kernel, output.shape[1:])
                for kernel in kernels
                for output in kernel.operands("Outputs")
                if rows in output.shape and output.dtype in ("Half", "BFloat16")
            ]
            assert all("Scat" in kernel.name for kernel, _ in written), name
            updates = len(stage.cache_ports) * (stage.lowering == Lowering.NATIVE)
            assert [shape for _, shape in written] == [(heads, rows, dim)] * updates, name
            for kernel in (each for each in kernels if each.is_fused_attention):
                whole = any(rows in operand.shape for operand in kernel.operands("Inputs"))
                assert whole == (name == "decode/whole"), name

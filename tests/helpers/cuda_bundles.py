"""Bundles whose `cuda` graphs are lowered again from another's portable ones."""

import pytest

from mmexport.export.lowering.cpu import fuse_attention, fuse_cached_attention
from mmexport.export.lowering.tensorrt_moe import compute_all_experts
from mmexport.export.options import BuildOptions, LimitOptions
from mmexport.export.rebuild import rebuild
from mmexport.runtime.enums import Target


def relowered(bundle, folder, max_batch=None, **limits):
    options = BuildOptions([Target.CUDA], limits=LimitOptions(max_batch=max_batch, **limits))
    return rebuild(bundle.folder, folder, options, print)[0]


def lowered_as_released(bundle, folder):
    """By the passes of 0.1, for an unquantised 16-bit bundle."""

    def lower(model, *_):
        compute_all_experts(model)
        fuse_attention(model)
        fuse_cached_attention(model)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mmexport.export.lowering.lower.lower_for_cuda", lower)
        return relowered(bundle, folder)

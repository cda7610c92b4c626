"""GPTQ (Frantar et al., 2022), for single matrices and for stacks of routed experts.

Input channels are rounded in turn, and the later ones compensate for each rounding error.
"""

import torch
from torch import Tensor
from torch.nn import functional

from mmexport.calibration.observers import hessian_of, output_error
from mmexport.calibration.rounding import (
    BLOCKS,
    Kind,
    QuantizedTensor,
    as_stored,
    full_scales,
    global_scale_of,
    in_blocks,
    round_to_nearest,
    storage_type,
    weight_levels,
)
from mmexport.runtime.bundle.contract import BLOCK

DAMPING = 0.03  # of the Hessian's mean diagonal: a few samples leave many directions unseen
SHRINKS = (1, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7)
_STRIDE = 64  # input channels rounded between updates of all the remaining ones
GROUP = 8  # experts quantised together, to batch GPTQ's many small operations


def gptq(weight: Tensor, hessian: Tensor, kind: Kind, dtype: torch.dtype) -> QuantizedTensor:
    """Quantise `weight` [..., inputs, outputs]. `hessian` is the sum of x'x over its inputs x."""
    blocks = in_blocks(weight.float(), kind)
    *stack, count, size, outputs = blocks.shape
    if spare := count * size - weight.shape[-2]:
        hessian = functional.pad(hessian, (0, spare, 0, spare))
    energies = hessian.diagonal(dim1=-2, dim2=-1)
    scales, global_scale = _best_scales(blocks, energies.unflatten(-1, (count, size)), kind, dtype)
    # Activation order: the strongest channels go first, while most are left to compensate.
    order = energies.argsort(dim=-1, descending=True)
    feedback = _feedback(hessian, order)
    by_row = order[..., None].expand(*stack, -1, outputs)
    rest = blocks.flatten(-3, -2).gather(-2, by_row)
    levels = torch.empty_like(rest, dtype=storage_type(kind))
    for start in range(0, count * size, _STRIDE):
        own = slice(start, start + _STRIDE)
        own_scales = scales.expand(*stack, -1, outputs).gather(-2, by_row[..., own, :] // size)
        rows, inner = rest[..., own, :], feedback[..., own, own]
        for index in range(rows.shape[-2]):
            row, scale = rows[..., index, :], own_scales[..., index, :]
            levels[..., start + index, :] = level = weight_levels(row, scale, kind)
            row.addcmul_(level, scale, value=-1)  # `row` now holds its rounding error
            shares = inner[..., index, index + 1 :, None]
            rows[..., index + 1 :, :].addcmul_(shares, row[..., None, :], value=-1)
        rest[..., own.stop :, :] -= feedback[..., own, own.stop :].mT @ rows
    undone = order.argsort(dim=-1)[..., None].expand_as(levels)
    values = levels.view(torch.int8).gather(-2, undone).view(levels.dtype)
    return QuantizedTensor(kind, values, scales, None, global_scale)


def _best_scales(
    blocks: Tensor, energies: Tensor, kind: Kind, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """Each block's scale, and any global one. With 16 levels, clipping can pay."""
    full = full_scales(blocks, kind)
    global_scale = global_scale_of(full, kind)
    best, least = as_stored(full, dtype, global_scale), torch.full_like(full, torch.inf)
    for shrink in SHRINKS if kind in BLOCKS else ():
        scales = as_stored(full * shrink, dtype, global_scale).unsqueeze(-2)
        errors = weight_levels(blocks, scales, kind).mul_(scales).sub_(blocks).square_()
        costs = (energies.unsqueeze(-2) @ errors).squeeze(-2)
        best, least = torch.where(costs < least, scales.squeeze(-2), best), costs.minimum(least)
    return best, global_scale


def _feedback(hessian: Tensor, order: Tensor) -> Tensor:
    """A matrix whose row i is how much of input channel i's error each later channel absorbs."""
    backwards = order.flip(-1)
    ordered = hessian.gather(-2, backwards[..., :, None].expand_as(hessian))
    ordered = ordered.gather(-1, backwards[..., None, :].expand_as(hessian))
    diagonal = ordered.diagonal(dim1=-2, dim2=-1)
    diagonal += DAMPING * diagonal.mean(dim=-1, keepdim=True) + torch.finfo(torch.float32).tiny
    # Factoring in reverse gives the inverse's upper factor without forming the inverse.
    ordered = torch.linalg.cholesky(ordered).flip(-2, -1)
    factor = torch.diag_embed(ordered.diagonal(dim1=-2, dim2=-1))
    result: Tensor = torch.linalg.solve_triangular(ordered, factor, upper=True, left=False)
    return result


def quantize_experts(
    gate_up: Tensor, down: Tensor, routed: Tensor | None, is_small: bool, dtype: torch.dtype
) -> tuple[list[tuple[QuantizedTensor, float]], int]:
    """Return both quantised stacks with their worst expert's error, and the unseen experts' count.

    A row of `routed` is one token's input, followed by its routing weight for every expert.
    """
    count, width, inner = down.shape
    kind: Kind = "int4" if is_small and width % BLOCK == inner % BLOCK == 0 else "int8"
    routed = gate_up.new_zeros(0, width + count).float() if routed is None else routed
    firsts, seconds, unseen = [], [], 0
    for group in torch.arange(count).split(GROUP):
        rows = [routed[routed[:, width + expert] != 0, :width] for expert in group.tolist()]
        unseen += sum(not len(own) for own in rows)
        first = gate_up[group].float().mT
        firsts.append(_quantize(first, rows, kind, dtype))
        both = (own @ weight for own, weight in zip(rows, first, strict=True))
        rows = [functional.silu(x[:, 0::2]) * x[:, 1::2] for x in both]
        seconds.append(_quantize(down[group].float().mT, rows, kind, dtype))
    return [_joined(firsts), _joined(seconds)], unseen


def _quantize(
    weights: Tensor, rows: list[Tensor], kind: Kind, dtype: torch.dtype
) -> tuple[QuantizedTensor, float]:
    rounded, worst = round_to_nearest(weights, kind, dtype), 0.0
    if used := [index for index, own in enumerate(rows) if len(own)]:
        hessian = torch.stack([hessian_of(rows[index]) for index in used])
        better = gptq(weights[used], hessian, kind, dtype)
        rounded.values[used], rounded.scales[used] = better.values, better.scales
    for index in used:
        own = QuantizedTensor(kind, rounded.values[index], rounded.scales[index])
        worst = max(worst, output_error(rows[index], weights[index], own))
    return rounded, worst


def _joined(groups: list[tuple[QuantizedTensor, float]]) -> tuple[QuantizedTensor, float]:
    parts, errors = zip(*groups, strict=True)
    values = torch.cat([part.values for part in parts])
    return QuantizedTensor(parts[0].kind, values, torch.cat([part.scales for part in parts])), max(
        errors
    )

"""The best of a vocabulary's scores, found by the whole GPU."""

import math

import onnx_ir as ir

from mmexport.export.lowering.editing import Editor, inputs_of, nodes_of

FLOAT = ir.DataType.FLOAT
GROUP = 128  # scores that are first reduced to their best


def find_best_by_groups(model: ir.Model) -> None:
    """One thread block runs each row of a TopK, so it gets only the groups with the highest maxima.

    The k best scores lie in the k best groups.
    """
    for node in nodes_of(model, "TopK"):
        scores, k = inputs_of(node)
        if not scores.is_graph_output():  # a router's, which are few
            continue
        size, count = _last_size(scores), _last_size(node.outputs[0])
        groups = math.ceil(size / GROUP)
        if groups <= 2 * count:
            continue
        edit = Editor(node)
        if spare := groups * GROUP - size:
            lowest = edit.constant(FLOAT.min, FLOAT)
            scores = edit("Pad", scores, edit.constant([0, spare]), lowest, edit.constant([-1]))
        grouped = edit("Reshape", scores, edit.constant([0, groups, GROUP]))
        maxima = edit("ReduceMax", grouped, edit.constant([2]), keepdims=0)
        _, best = edit.add("TopK", [maxima, k], 2)
        starts = edit("Unsqueeze", edit("Mul", best, edit.constant(GROUP)), edit.constant([2]))
        ids = edit("Flatten", edit("Add", starts, edit.constant(range(GROUP))), axis=1)
        values, places = edit.add("TopK", [edit("GatherElements", scores, ids, axis=1), k], 2)
        edit.replace([values, edit("GatherElements", ids, places, axis=1)])


def _last_size(value: ir.Value) -> int:
    assert value.shape is not None
    size = value.shape[-1]
    assert isinstance(size, int)
    return size

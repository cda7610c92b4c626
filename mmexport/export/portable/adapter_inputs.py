"""Gives a portable graph inputs for LoRA factors, beside each matmul of a linear layer."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from mmexport.export.checkpoint.reader import Checkpoint
from mmexport.export.lowering.editing import Editor, inputs_of, nodes_of
from mmexport.graphs.blocks import Step, Weight
from mmexport.graphs.definition import ModelDefinition
from mmexport.runtime.bundle.adapters import MASK_PORTS, RANK_AXES, AdaptedMatmul, AdapterSpec
from mmexport.runtime.bundle.components import Component, Port
from mmexport.runtime.enums import Precision


def _adaptable(steps: Sequence[Step]) -> Iterator[tuple[AdaptedMatmul, Step, Weight]]:
    for step in steps:
        for parameter, weight in step.matrices.items():
            module = parameter.removesuffix(".weight")
            names = (str(source).removesuffix(".weight") for source in weight.sources)
            modules = tuple(zip(names, (shape[0] for shape in weight.shapes), strict=True))
            name, kind = f"{step.name}.{module}", f"{step.name.partition('.')[0]}.{module}"
            yield AdaptedMatmul(name=name, kind=kind, modules=modules), step, weight


def adapter_spec(definition: ModelDefinition, checkpoint: Checkpoint) -> AdapterSpec:
    """A drafter takes none: its guesses are checked, so they need not follow an adapter."""
    matmuls = {
        name: tuple(matmul for matmul, *_ in _adaptable(steps))
        for name, steps in definition.components.items()
        if name != "drafter"
    }
    processor = checkpoint.image_processor if definition.media.image else {}
    words = checkpoint.json("special_tokens_map.json") | checkpoint.json("tokenizer_config.json")
    return AdapterSpec(
        matmuls=matmuls,
        same_modules=definition.same_modules,
        processor=processor,
        tokenizer={key: words.get(key) for key in ("chat_template", "eos_token")},
    )


def with_adapter_ports(
    component: Component, steps: Sequence[Step], precision: Precision
) -> Component:
    shapes: dict[str, tuple[int | str, ...]] = {}
    for matmul, _, weight in _adaptable(steps):
        rank, (inputs, outputs) = RANK_AXES + matmul.kind, weight.shape
        # A tower runs one request at a time, on tensors of any number of axes.
        shapes[MASK_PORTS + matmul.kind] = ("batch", 1, rank) if component.cache_ports else (rank,)
        shapes |= zip(matmul.factors, ((inputs, rank), (rank, outputs)), strict=True)
    ports = (Port(name=name, dtype=precision.dtype, shape=shape) for name, shape in shapes.items())
    return component.model_copy(update={"inputs": (*component.inputs, *ports)})


def add_adapters(model: ir.Model, steps: Sequence[Step]) -> None:
    """Call this before quantising, so that the factors see each input as the source model does."""
    given = {value.name: value for value in model.graph.inputs}
    matmuls = {
        (step.name, weight.name): each
        for each, step, weight in _adaptable(steps)
        if each.factors[0] in given
    }
    for node in nodes_of(model, "MatMul"):
        x, weight = inputs_of(node)
        matmul = matmuls.pop((str(node.name).partition("/")[0], str(weight.name)), None)
        if matmul:
            edit, (a, b) = Editor(node), (given[name] for name in matmul.factors)
            own = edit("Mul", edit("MatMul", x, a), given[MASK_PORTS + matmul.kind])
            edit.replace([edit("Add", edit("MatMul", x, weight), edit("MatMul", own, b))])
    assert not matmuls, list(matmuls)

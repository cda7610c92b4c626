"""Generates each component's probe inputs, and records what torch computes from them."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mmexport.graphs.torch_backend import Modules, TorchBackend
from mmexport.runtime.bundle.components import Component
from mmexport.runtime.bundle.contract import (
    DECODE,
    ENCODE,
    FIRST_QUERY_ROW,
    PREFILL,
    ROUTING_MARGIN,
    SOURCE_STATES,
    TEXT_ROW,
    TOKEN_MASK,
    VERIFY,
)
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.bundle.preprocessing import RotaryAngles
from mmexport.runtime.enums import Precision
from mmexport.runtime.errors import non_finite_error
from mmexport.runtime.media.processors.registry import Processors
from mmexport.runtime.runners import probe
from mmexport.runtime.runners.component import ComponentRunner
from mmexport.runtime.runners.step import every_row, last_rows
from mmexport.runtime.utils import Array

# (cached tokens, new tokens). Kernels treat a first chunk, a later one and one token differently.
_CHUNKS = ((0, 7), (7, 4), (11, 1))
# These verify drafts. With recurrent layers, the last token of each is padding.
_DRAFTS = ((12, 3), (13, 3), (7, 3))
# Two sequences, since a near tie in an early token's routing disturbs the rest of its sequence.
_ROUTED_CHUNKS = ((0, 5), (5, 4), (0, 8))
# A decoder of text shows one token of each call, so it needs more sequences.
_ROUTED_TEXT_CHUNKS = (*_CHUNKS, (12, 1), *((0, 3), (3, 2), (5, 1), (6, 1), (7, 3)) * 3)
# Only a second step shows that the first stored its state. Engines pass states on within a chunk.
_STATE_CHUNKS, _LONG_CHUNK = (*_CHUNKS, (12, 1), (13, 3), (15, 1)), (0, 70)
_MEDIA_ROWS = 3


def decoder_calls(
    manifest: Manifest, component: Component, tower_rows: Array
) -> list[probe.ProbeCall]:
    """A decoder's probe inputs. They use real tower embeddings, which have the expected scale."""
    random = np.random.default_rng(0)
    angles, ports = RotaryAngles(manifest.positions.rotary), component.ports
    vocabulary = int(ports["logits"].shape[1]) if "logits" in ports else 256
    calls = []
    for past, rows in _chunks_of(component):
        profile = DECODE if rows == 1 and DECODE in component.profiles else PREFILL
        profile = VERIFY if (past, rows) in _DRAFTS else profile
        media = tower_rows[: _MEDIA_ROWS if past == 0 else 1]
        merge_index = np.full((1, rows), TEXT_ROW, np.int32)
        if "token_ids" not in ports:
            media = np.roll(tower_rows, -past, axis=0)[:rows]
            merge_index[0] = np.arange(rows) % len(media)
        elif past == 0:
            media = media[: rows - 2]
            merge_index[0, 2 : 2 + len(media)] = np.arange(len(media))
        elif manifest.queries:
            merge_index[0, 1:3] = (
                FIRST_QUERY_ROW,
                FIRST_QUERY_ROW + 1 - sum(manifest.queries.counts),
            )
        # Each rotary axis gets different positions, so that mixing up axes changes the result.
        positions = past + np.arange(rows) + np.arange(angles.axis_count)[:, None]
        inputs = {
            "token_ids": random.integers(0, vocabulary, (1, rows), np.int32),
            "media_rows": media,
            "merge_index": merge_index,
            "angles": angles(positions)[None],
            "past_lengths": np.array([past], np.int32),
            "penalties": random.choice(np.array([1, 1.5], np.float32), (1, vocabulary)),
            TOKEN_MASK: np.ones((1, rows), np.float32),
            **(every_row(1, rows) if profile == VERIFY else last_rows([rows], rows)),
        }
        inputs[TOKEN_MASK][0, -1] = profile != VERIFY
        if SOURCE_STATES in ports:
            shape = ports[SOURCE_STATES].shape_at({"batch": 1, "sequence": rows})
            inputs[SOURCE_STATES] = random.standard_normal(shape, np.float32)
        calls.append(
            probe.ProbeCall(profile, {name: inputs[name] for name in inputs if name in ports})
        )
    return probe.that_fit(calls, component)


def _chunks_of(component: Component) -> tuple[tuple[int, int], ...]:
    chunks: tuple[tuple[int, int], ...] = _STATE_CHUNKS if component.state_ports else _CHUNKS
    if VERIFY in component.profiles and not component.state_ports:
        chunks = (*chunks, _DRAFTS[0])
    if ROUTING_MARGIN in component.ports:
        chunks = _ROUTED_TEXT_CHUNKS if "logits" in component.ports else _ROUTED_CHUNKS
    return (*chunks, _LONG_CHUNK) if component.state_ports else chunks


def record_probe(
    bundle: Bundle, component: Component, modules: Modules, folder: Path
) -> list[probe.ProbeCall]:
    """Compute a component's probe in fp32, and write it into `folder`.

    For a decoder, `bundle` must already hold the tower's probe.
    """
    manifest = bundle.manifest
    if component.name == manifest.tower.name:
        calls = [probe.ProbeCall(ENCODE, *Processors(manifest.ceilings.media).tower.probe_inputs())]
    else:
        tower_rows = probe.load_probe(bundle.file(manifest.tower.probe))[0].arrays["media_rows"][0]
        calls = decoder_calls(manifest, component, tower_rows)
    exact = TorchBackend({component.name: modules}, Precision.FP32)
    runner = ComponentRunner(bundle, component, [exact])
    calls = [
        replace(
            call,
            arrays=call.arrays | probe.outputs_of(runner, binding),
            between=dict(exact.between),
        )
        for call, binding in zip(calls, probe.run_probe(runner, calls), strict=True)
    ]
    probe.save_probe(folder / component.probe, calls)
    return calls


def rounding_error(
    bundle: Bundle,
    component: Component,
    calls: list[probe.ProbeCall],
    modules: Modules,
    precision: Precision,
) -> float:
    """The error against the probe of a correct run that rounds more coarsely."""
    runner = ComponentRunner(
        bundle, component, [TorchBackend({component.name: modules}, precision)]
    )
    played = [probe.outputs_of(runner, binding) for binding in probe.run_probe(runner, calls)]
    worst = max(
        max(probe.output_errors(outputs, call.arrays).values())
        for call, outputs in zip(calls, played, strict=True)
    )
    if not np.isfinite(worst):  # ONNX Runtime's CPU provider would hide this
        raise non_finite_error(runner.component.name)
    # With routed experts, the worst token's error comes from another expert, not from rounding.
    return (
        float(np.median(probe.state_errors(played, calls)))
        if ROUTING_MARGIN in runner.ports
        else worst
    )

"""Measures a bundle against what the unquantised model gave for the same samples."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from mmexport.calibration.layerwise import TensorStore
from mmexport.calibration.observers import spread
from mmexport.calibration.samples import Sample
from mmexport.runtime.backends.base import Tensor
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.errors import non_finite_error
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.inputs.prompt import Prompt, media_and_prompt
from mmexport.runtime.media.processors.base import PlannedMedia
from mmexport.runtime.runners.decoder import DecoderRunner
from mmexport.runtime.runners.prediction import Prediction
from mmexport.runtime.utils import Array

ANSWER_TOKENS = 128
CACHE_BYTES = 1 << 30
LARGEST_BATCH = 32


def prepare(model: Executor, sample: Sample) -> tuple[Sequence[PlannedMedia], Prompt | None]:
    """A sample's planned media and its prompt. The prompt is None for a tower-only bundle."""
    manifest = model.manifest
    builder = model.prompt_builder if manifest.decoders else None
    with sample.named_in_errors():
        return media_and_prompt(manifest, sample.turns(manifest.media), builder)


def measure(model: Executor, samples: Sequence[Sample], expected: TensorStore) -> dict[str, float]:
    """The figures of a `Quality` report. `expected` is keyed by output name and sample number."""
    errors: dict[str, list[float]] = {"rows": [], "states": []}

    def compare(name: str, number: int, actual: Array) -> None:
        values = torch.from_numpy(actual.astype(np.float32))
        errors[name].append(spread(values, expected[name, number][name]))

    def prompts() -> Iterator[tuple[Prompt, Tensor | None]]:
        for number, sample in enumerate(samples):
            media, prompt = prepare(model, sample)
            if (rows := model.tower.encode(media)) is not None:
                compare("rows", number, rows.read())
            if prompt and model.manifest.gives_states:
                compare("states", number, model.state_runner.states(prompt, rows)["query_states"])
            elif prompt:
                yield prompt, rows

    scores = _Scores(expected)
    if model.manifest.decoders and model.manifest.writes_text:
        follow(model.decoder, model.manifest.limits.max_batch, prompts(), scores.next_token)
    else:
        list(prompts())
    figures = {
        f"{name}_error": float(np.mean(each) ** 0.5) for name, each in errors.items() if each
    }
    if scores.divergences:
        figures["tokens"] = len(scores.divergences)
        figures["top_1"] = float(np.mean(scores.agreements))
        figures["kl"] = float(np.mean(scores.divergences))
    return figures


class _Scores:
    def __init__(self, expected: TensorStore) -> None:
        self._expected = expected
        self._steps: dict[int, int] = {}
        self.agreements: list[bool] = []
        self.divergences: list[float] = []

    def next_token(self, number: int, prediction: Prediction) -> int | None:
        step = self._steps[number] = self._steps.get(number, -1) + 1
        theirs = self._expected["logits", number, step]["logits"].double().log_softmax(0)
        ours = torch.from_numpy(prediction.logits()).double().log_softmax(0)
        self.divergences.append(float(theirs.exp() @ (theirs - ours)))
        self.agreements.append(bool(theirs.argmax() == ours.argmax()))
        return int(theirs.argmax()) if ("logits", number, step + 1) in self._expected else None


def batch_that_fits(manifest: Manifest, context: int) -> int:
    sizes = {"batch": 1, "context": context}
    ports = (port for port in manifest.decoder.inputs if port.is_in_slot)
    slot = sum(4 * math.prod(port.shape_at(sizes)) for port in ports)
    return min(max(CACHE_BYTES // slot, 1), LARGEST_BATCH)


def follow(
    decoder: DecoderRunner,
    batch: int,
    prompts: Iterator[tuple[Prompt, Tensor | None]],
    next_token: Callable[[int, Prediction], int | None],
) -> None:
    """Decode prompts in batches, with `next_token` choosing each token or None to end a sequence.

    `next_token` is given the prompt's index and the model's prediction.
    """
    running: list[tuple[int, int | None]] = []  # by slot: the prompt's number, and its next token
    numbered = enumerate(prompts)

    def advanced(number: int, prediction: Prediction) -> tuple[int, int | None]:
        if not prediction.finite:
            raise non_finite_error(decoder.runner.component.name)
        return number, next_token(number, prediction)

    while True:
        for slot in reversed(range(len(running))):
            if running[slot][1] is None:
                decoder.release(slot)
                running[slot] = running[-1]
                running.pop()
        if len(running) < batch and (upcoming := next(numbered, None)):
            running.append(advanced(upcoming[0], decoder.prefill(*upcoming[1])))
        elif running:
            predictions = decoder.decode([token or 0 for _, token in running])
            running = list(map(advanced, (number for number, _ in running), predictions))
        else:
            return

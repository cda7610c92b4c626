"""Runs the samples through the unquantised model: the tower, greedy answers, then the decoder."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256

import numpy as np
import torch

from mmexport.calibration.evaluate import ANSWER_TOKENS, follow, prepare
from mmexport.calibration.layerwise import Chunk, ChunkSequence, TensorStore, layer_passes
from mmexport.calibration.observers import StepStatistics
from mmexport.calibration.quantizer import Quantizer
from mmexport.calibration.samples import Sample
from mmexport.graphs.fp16_overflow import Peaks
from mmexport.graphs.torch_backend import Modules
from mmexport.runtime.backends.base import HOST, Tensor
from mmexport.runtime.bundle.components import Component
from mmexport.runtime.bundle.contract import PREFILL
from mmexport.runtime.bundle.preprocessing import RotaryAngles
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.inputs.prompt import Prompt
from mmexport.runtime.runners.prediction import Prediction
from mmexport.runtime.runners.prefill import chunk_inputs, expert_runs
from mmexport.runtime.runners.tower import layer_rows
from mmexport.runtime.utils import Array, key_of

ComponentPeaks = dict[str, dict[str, Peaks]]  # by step, and then by module


def _decoder_bytes(model: Executor, prompt: Prompt, is_held_out: bool) -> int:
    """Disk for one sample: media embeddings and their copy, hidden states, and held-out logits."""
    logits = model.manifest.decoder.ports.get("logits")
    values = 3 * (len(prompt) + ANSWER_TOKENS) * model.manifest.row_width
    return 4 * (values + (ANSWER_TOKENS * int(logits.shape[1]) if logits and is_held_out else 0))


def _for_sampling(logits: torch.Tensor, ends: Sequence[int], seed: Sequence[int]) -> torch.Tensor:
    """Logits whose largest is a draw from their softmax, and no end token."""
    noise = np.random.default_rng(seed).gumbel(size=len(logits))
    noise[[each for each in ends if each < len(noise)]] = -np.inf
    return logits + torch.from_numpy(noise)


class Calibrator:
    """Gathers activation statistics on `calibration_set`, and reference outputs on `held_out`."""

    def __init__(
        self,
        modules: Mapping[str, Modules],
        calibration_set: Sequence[Sample],
        held_out: Sequence[Sample],
        scratch: TensorStore,
        device: torch.device,
        progress: Callable[[str], None],
        improvises: bool = False,
    ) -> None:
        """If it `improvises`, the answers to calibrate on are sampled, and run to full length."""
        self._improvises = improvises
        self._modules, self._scratch = modules, scratch
        self._samples = list(dict.fromkeys([*held_out, *calibration_set]))
        self._calibration_set = {self._samples.index(sample) for sample in calibration_set}
        self._held_out, self._device, self._progress = len(held_out), device, progress
        self.digest = key_of(self._calibration_set, self._held_out)  # grows to cover every input
        self.prompts: list[Prompt] = []
        self.disk_bytes = 0  # what `run` will add to the tensor stores
        self._items: list[list[tuple[int, list[Chunk]]]] = []  # by sample: (tokens, tower calls)
        self.peaks: dict[str, ComponentPeaks] = {name: {} for name in modules}
        self.score_peaks = dict.fromkeys(modules, 0.0)

    def read_samples(self, model: Executor) -> None:
        """Preprocess and store the samples. This needs no weights, so bad samples fail early."""
        sides = (tower := model.manifest.tower).dimensions
        for number, sample in enumerate(self._samples):
            media, prompt = prepare(model, sample)
            self.prompts += [replace(prompt, media=())] if prompt else []
            if prompt:
                self._add_to_digest([prompt.token_ids, prompt.positions])
                self.disk_bytes += _decoder_bytes(
                    model, prompt, is_held_out=number < self._held_out
                )
            self._items.append([])
            with sample.named_in_errors():
                for index, item in enumerate(media):
                    chunks: list[Chunk] = []
                    for inputs in item.tower_batches(1):
                        self._add_to_digest(inputs.values())
                        rows = layer_rows(tower, item, inputs)
                        self.disk_bytes += 4 * rows * (sides.width + 2 * sides.head_dim)
                        chunks.append(self._chunk(tower, (number, index, len(chunks)), inputs))
                    self._items[-1].append((item.tokens, chunks))
        if not any(self._items[number] for number in self._calibration_set):
            kinds = " or ".join(model.manifest.media.kinds)
            raise MMExportError(
                f"the calibration samples hold no {kinds}, and text alone gives statistics that "
                "spoil answers about media: add some"
            )

    def run(
        self, model: Executor, quantizers: Mapping[str, Quantizer], expected: TensorStore
    ) -> None:
        """Calibrate on the unquantised `model`, and save its held-out outputs in `expected`."""
        manifest = model.manifest
        calls = [[chunk] for items in self._items for _, chunks in items for chunk in chunks]
        self._run_layers({"tower": len(self._modules["tower"].steps)}, calls, quantizers)
        for number in range(self._held_out):
            if (rows := self._rows(number)) is not None:
                expected["rows", number] = {"rows": rows}
        if not manifest.decoders:
            return
        prompts = (self._answered if manifest.writes_text else self._with_states)(model, expected)
        sequences = [self._sequence(model, n, prompts[n]) for n in sorted(self._calibration_set)]
        # A decoder's last step has no matmul to calibrate.
        depths = {each.name: len(self._modules[each.name].steps) - 1 for each in manifest.decoders}
        self._run_layers(depths, sequences, quantizers)

    def _add_to_digest(self, arrays: Iterable[Array]) -> None:
        self.digest = key_of(self.digest, [sha256(each.tobytes()).digest() for each in arrays])

    def _run_layers(
        self,
        depths: Mapping[str, int],
        sequences: Sequence[ChunkSequence],
        quantizers: Mapping[str, Quantizer],
    ) -> None:
        modules = {
            n: self._modules[n]._replace(steps=self._modules[n].steps[:d])
            for n, d in depths.items()
        }
        calibration_set = [each for each in sequences if each[0].key[0] in self._calibration_set]
        others = [each for each in sequences if each[0].key[0] not in self._calibration_set]
        leader, depth = next(iter(depths.items()))
        for index, layer in enumerate(layer_passes(modules, self._scratch, self._device), 1):
            self._progress(f"calibrating the {leader}: step {index} of {depth}")
            seen = {
                name: quantizers[name].statistics(step) if name in quantizers else StepStatistics()
                for name, step in layer.steps.items()
            }
            layer.advance(calibration_set, seen)
            layer.advance(others, {})
            for name, step in layer.steps.items():
                self.peaks[name][step.name] = dict(seen[name].peaks)
                self.score_peaks[name] = max(self.score_peaks[name], seen[name].score_peak)
                if name in quantizers:
                    quantizers[name].observe(layer, seen[name])
            seen.clear()

    def _answered(self, model: Executor, expected: TensorStore) -> list[Prompt]:
        """Return each prompt extended by its answer, and save the held-out logits."""
        self._progress(f"answering {len(self.prompts)} samples with the unquantised model")
        manifest, answers = model.manifest, [list[int]() for _ in self.prompts]

        def next_token(number: int, prediction: Prediction) -> int | None:
            answer, logits = answers[number], torch.from_numpy(prediction.logits())
            if number < self._held_out:
                expected["logits", number, len(answer)] = {"logits": logits}
            room = min(ANSWER_TOKENS, manifest.limits.max_context - len(self.prompts[number]))
            if self._improvises and number >= self._held_out:
                logits = _for_sampling(
                    logits, manifest.sampling.end_token_ids, (number, len(answer))
                )
            token = int(logits.argmax())
            if token in manifest.sampling.end_token_ids or len(answer) + 1 >= room:
                return None
            answer.append(token)
            return token

        follow(model.decoder, manifest.limits.max_batch, self._with_rows(), next_token)
        del model.decoder  # frees the KV cache
        return list(map(Prompt.continued, self.prompts, answers))

    def _with_states(self, model: Executor, expected: TensorStore) -> list[Prompt]:
        for number, (prompt, rows) in zip(range(self._held_out), self._with_rows(), strict=False):
            states = model.state_runner.states(prompt, rows)["query_states"]
            expected["states", number] = {"states": torch.from_numpy(states)}
        return self.prompts

    def _with_rows(self) -> Iterator[tuple[Prompt, Tensor | None]]:
        for number, prompt in enumerate(self.prompts):
            tensor = None
            if (rows := self._rows(number)) is not None:
                tensor = HOST.allocate(tuple(rows.shape), np.float32)
                tensor.fill(rows.numpy())
            yield prompt, tensor

    def _rows(self, number: int) -> torch.Tensor | None:
        rows = [
            torch.cat([self._scratch[chunk]["media_rows"][0] for chunk in chunks])[:tokens]
            for tokens, chunks in self._items[number]
        ]
        return torch.cat(rows) if rows else None

    def _sequence(self, model: Executor, number: int, prompt: Prompt) -> ChunkSequence:
        manifest, rows = model.manifest, self._rows(number)
        angles, chunks = RotaryAngles(manifest.positions.rotary), list[Chunk]()
        runs = expert_runs(prompt) if len(manifest.decoders) > 1 else [(False, range(len(prompt)))]
        for is_media, run in runs:
            component = manifest.decoders[is_media]
            for inputs in chunk_inputs(prompt, run, component.profiles[PREFILL], angles):
                # Store only the media embeddings that this chunk uses.
                index = inputs["merge_index"]
                used = index[index >= 0]
                inputs["merge_index"] = np.where(index >= 0, index - used[:1].sum(), index)
                own = rows[used].numpy() if rows is not None and len(used) else None
                inputs["media_rows"] = np.zeros((1, manifest.row_width)) if own is None else own
                chunks.append(self._chunk(component, (number, len(chunks)), inputs))
        return chunks

    def _chunk(
        self, component: Component, key: tuple[int, ...], inputs: Mapping[str, Array]
    ) -> Chunk:
        chunk = Chunk(component.name, key)
        self._scratch[chunk] = {
            name: torch.from_numpy(
                np.array(values, "float32" if "float" in port.dtype else port.dtype)
            )
            for name, values in inputs.items()
            if (port := component.ports.get(name))
        }
        return chunk

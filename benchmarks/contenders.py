"""One request, and the ways that `benchmarks/gpu.py` answers it."""

import sys
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.meters import decode_rate, now
from benchmarks.resident_backend import ResidentBackend
from mmexport.export.bench import greedy_in_full
from mmexport.export.ceilings import bytes_per_token
from mmexport.export.compare import check_graphs
from mmexport.export.limits import WantedLimits
from mmexport.export.planning import plan_manifest, read_source
from mmexport.export.reference import Reference
from mmexport.export.sample import request_or_sample, sample_image
from mmexport.export.weight_layout import pieces_of
from mmexport.graphs.torch_execution import torch_dtype
from mmexport.runtime.backends.cuda_memory import CudaMemory
from mmexport.runtime.backends.memory import HOST
from mmexport.runtime.bundle import TOKENIZER_FILE, Bundle
from mmexport.runtime.choosing import Chosen
from mmexport.runtime.comparison import relative_error
from mmexport.runtime.components import Export
from mmexport.runtime.loading import load_model
from mmexport.runtime.manifest import Source
from mmexport.runtime.media.planned import PlannedMedia
from mmexport.runtime.messages import read_messages
from mmexport.runtime.model import LoadedModel
from mmexport.runtime.placement import Placement

IMAGE_SIZE, IMAGE_TOKENS, CONTEXT = (896, 896), 1280, 2048
CHECKED_TOKENS = 8


class Timing(NamedTuple):
    tower_seconds: float
    prefill_seconds: float
    decode_rate: float  # tokens a second, over the whole batch


class Workload:
    """Preprocessing is left out of every timing."""

    def __init__(self, checkpoint, precision, device, batch, new_tokens, scratch):
        self.device, self.new_tokens, self.scratch = device, new_tokens, scratch
        self.model = read_source(Source(model=checkpoint))
        media, context = self.model.definition.media, self.model.definition.max_context
        image_tokens = IMAGE_TOKENS if media.image else None
        self.limits = WantedLimits(min(CONTEXT, context), batch, image_tokens)
        self.manifest = plan_manifest(self.model, precision, self.limits)
        images = [{"image": sample_image(IMAGE_SIZE)}] if media.image else []
        self.turns = read_messages(request_or_sample(media, None, images))
        exact = Reference(self.model.source, self.manifest, on_gpu=device.type == "cuda")
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            self.expected = exact.trace(self.turns, CHECKED_TOKENS)
        self.rounding_error = 0  # of transformers itself, in the dtype that is measured

    @property
    def bytes_per_token(self):
        """Halfway through the answer."""
        return bytes_per_token(self.manifest, len(self.expected.prompt_ids) + self.new_tokens // 2)

    def build(self, target):
        """Returns what loads it. The torch backend needs none of the libraries imported here."""
        from mmexport.export.build import build
        from mmexport.export.options import BuildOptions

        options = BuildOptions([target], self.manifest.precision, self.limits)
        folder, progress = self.scratch / "bundle", partial(print, file=sys.stderr)
        bundle, _ = build(self.model.source, folder, options, progress)
        return lambda: Ours(self, load_model(bundle, Chosen(target, target, (0,))))

    def torch_loader(self):
        """It has no probe, so it is allowed what a bundle would be for transformers' own error."""
        model, manifest = self.model, self.manifest
        export = Export(rounding_error=self.rounding_error)
        manifest = manifest.with_component(manifest.decoder, export=export)
        model.text.tokenizer.save(str(self.scratch / TOKENIZER_FILE))

        def read(weight):
            pieces = pieces_of(weight, model.checkpoint, torch_dtype(manifest.precision.dtype))
            return torch.cat([piece.flatten() for piece in pieces]).reshape(weight.shape)

        def load():
            memory = CudaMemory() if self.device.type == "cuda" else HOST
            backend = ResidentBackend(model.definition.components, read, memory)
            return Ours(self, LoadedModel(Bundle(self.scratch, manifest), Placement.on(backend)))

        return load


class Prepared(PlannedMedia):
    def __init__(self, item, most):
        self.grid, self._batches = item.grid, list(item.tower_batches(most))
        self._item = item

    @property
    def item_tokens(self):
        return self._item.item_tokens

    def tower_batches(self, most):
        return iter(self._batches)


class Ours:
    def __init__(self, workload, model):
        self._workload, self._model = workload, model
        prompt = model.prompter(workload.turns)
        media = [Prepared(item, model.tower.max_items) for item in prompt.media]
        self._prompt = replace(prompt, media=media)
        self._sampling = greedy_in_full(model.manifest, workload.new_tokens)

    def answer(self, batch):
        model, prompt, device = self._model, self._prompt, self._workload.device
        started = now(device)
        rows = model.tower.encode(prompt.media)
        encoded = now(device)
        model.decoder.prefill(prompt, rows)
        prefilled = now(device)
        model.decoder.release(0)
        return Timing(
            encoded - started,
            prefilled - encoded,
            decode_rate(model, prompt, self._sampling, batch),
        )

    def checks(self):
        prompt = self._prompt
        return list(
            map(str, check_graphs(self._model, prompt.media, prompt, self._workload.expected))
        )


class Transformers:
    def __init__(self, workload):
        self._workload, manifest = workload, workload.manifest
        on_gpu = workload.device.type == "cuda"
        self._reference = Reference(workload.model.source, manifest, manifest.precision, on_gpu)

    def answer(self, batch):
        turns, tokens = self._workload.turns, self._workload.new_tokens
        started, encoded, first, *_, last = self._reference.timed(turns, tokens, batch)[1]
        return Timing(encoded - started, first - encoded, batch * (tokens - 1) / (last - first))

    def checks(self):
        workload = self._workload
        own = self._reference.trace(workload.turns, 1)
        workload.rounding_error = max(
            relative_error(own.logits[0], workload.expected.logits[0]),
            relative_error(own.media_rows, workload.expected.media_rows),
        )
        return [f"relative error {workload.rounding_error:.1e} against itself in fp32"]

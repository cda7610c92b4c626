"""Quantises SmolVLM-256M, and holds its ONNX graphs to transformers on other photos."""

import argparse
import json
from itertools import cycle
from pathlib import Path

import numpy as np
import torch

from benchmarks.commands import mmexport, scratch_folder
from mmexport.calibration.evaluate import follow
from mmexport.calibration.samples import QUESTIONS
from mmexport.export.verify.cpu_backend import CpuCheckBackend
from mmexport.export.verify.reference import Reference
from mmexport.runtime.backends.ort import OrtBackend
from mmexport.runtime.backends.selection import Placement
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.enums import Target
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.inputs.messages import read_messages
from tests.helpers.support import PHOTOS, ask

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CALIBRATION = [
    *("astronaut.png", "brick.png", "cell.png", "clock_motion.png", "color.png", "grass.png"),
    *("horse.png", "ihc.png", "logo.png", "motorcycle_left.png", "retina.jpg", "text.png"),
]
UNSEEN = [
    *("camera.png", "chelsea.png", "coffee.png", "coins.png", "gravel.png"),
    *("hubble_deep_field.jpg", "moon.png", "page.png", "phantom.png", "rocket.jpg"),
]
UNSEEN_QUESTIONS = ("Can you describe this picture?", "What do you notice here? Be thorough.")
ANSWER_TOKENS, BATCH, RTX = 128, 10, Target.TENSORRT_RTX
# By name: the scheme, and whether it is calibrated.
BUILDS = {
    "int8, no samples": ("int8", False),
    "int8": ("int8", True),
    "w8a8": ("w8a8", True),
    "fp8": ("fp8", True),
    "int4, no samples": ("int4", False),
    "int4": ("int4", True),
}
COLUMNS = ("scheme", "weights over fp32", "decoder bits", "build", "cpu: top-1, KL")
COLUMNS += ("TensorRT's graph: top-1, KL", "the build's report")


def write_requests(path):
    questions = cycle(QUESTIONS)
    requests = [
        ask(next(questions).format("image"), str(PHOTOS / n)) for n in CALIBRATION for _ in "abc"
    ]
    path.write_text("".join(json.dumps({"messages": each}) + "\n" for each in requests))
    return path


def source_answers(manifest):
    reference = Reference(manifest.source, manifest)
    requests = [ask(question, PHOTOS / name) for name in UNSEEN for question in UNSEEN_QUESTIONS]
    return [
        (turns, reference.trace(turns, ANSWER_TOKENS)) for turns in map(read_messages, requests)
    ]


def alone(bundle):
    """At the default batch of one, which `benchmarks.speed` times and which rounds the most."""
    limits = bundle.manifest.limits.model_copy(update={"max_batch": 1})
    return Bundle(bundle.folder, bundle.manifest.model_copy(update={"limits": limits}))


def agreement(bundle, backend, answers):
    """The bundle is fed transformers' tokens."""
    model, logits = Executor(bundle, Placement.on(backend)), [[] for _ in answers]

    def next_token(number, prediction):
        own, tokens = logits[number], answers[number][1].token_ids
        own.append(prediction.logits())
        return tokens[len(own) - 1] if len(own) < len(tokens) else None

    prompts = (model.prompt_builder(turns) for turns, _ in answers)
    batch = bundle.manifest.limits.max_batch
    follow(model.decoder, batch, ((p, model.tower.encode(p.media)) for p in prompts), next_token)
    ours = torch.from_numpy(np.concatenate(logits)).log_softmax(1)
    theirs = torch.from_numpy(np.concatenate([each.logits for _, each in answers])).log_softmax(1)
    top_1 = (ours.argmax(1) == theirs.argmax(1)).float().mean()
    return f"{top_1:.3f}, {(theirs.exp() * (theirs - ours)).sum(1).mean():.4f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", action="append", choices=BUILDS, help="default: all")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the bundles")
    options, answers = parser.parse_args(), None
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    with scratch_folder(None) as scratch:
        data = ["--calibration", write_requests(scratch / "requests.jsonl")]
        for name in options.build or BUILDS:
            scheme, is_calibrated = BUILDS[name]
            folder = options.keep / name if options.keep else scratch / "bundle"
            run = mmexport(
                *("build", MODEL, "-o", folder, "--quantize", scheme),
                *("--target", "cpu", "--target", "tensorrt-rtx", "--no-engines"),
                *("--max-image-tokens", 64, "--max-context", 256, "--max-batch", BATCH),
                *(data if is_calibrated else []),
            )
            bundle = Bundle.open(folder)
            manifest, answers = bundle.manifest, answers or source_answers(bundle.manifest)
            stored = sum(manifest.file_sizes[each.weights] for each in manifest.components)
            fp32 = sum(4 * each.export.quantization.parameters for each in manifest.components)
            runs = (alone(bundle), OrtBackend(Target.CPU)), (bundle, CpuCheckBackend(RTX))
            cells = [
                *(name, f"{stored / fp32:.1%}"),
                f"{manifest.decoder.export.quantization.layer_bits:.2f}",
                f"{run.seconds:.0f} s",
                *(agreement(*each, answers) for each in runs),
                f"{manifest.quality.top_1:.3f}, {manifest.quality.kl:.4f}",
            ]
            print("|", " | ".join(cells), "|", flush=True)
    print(f"\n{sum(len(each.token_ids) for _, each in answers):,} tokens")


if __name__ == "__main__":
    main()

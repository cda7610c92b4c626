"""From a photo, a video and a recording to a tower's inputs, beside transformers' processors."""

import argparse
import statistics
import time
from functools import partial

import av
import numpy as np
import transformers
from PIL import Image
from transformers.image_utils import load_image
from transformers.video_utils import load_video

from benchmarks.commands import release_freed_memory, scratch_folder
from mmexport.diagnostics.roofline import peak_memory, resident_bytes
from mmexport.export.portable.source_model import read_source
from mmexport.runtime.bundle.manifest import Source
from mmexport.runtime.inputs.messages import read_messages
from mmexport.runtime.media.processors.registry import Processors
from tests.helpers import published
from tests.helpers.support import CAT, ask, photo, speech

CONTEXT, RATE = 18432, 30
HAS_TORCHVISION = transformers.utils.is_torchvision_available()


def textured(size):
    """With grain, since a smooth picture decodes faster than a camera's."""
    grain = np.random.default_rng(0).integers(-8, 9, (size[1], size[0], 1), np.int16)
    return (np.asarray(photo(CAT, size)) + grain).clip(0, 255).astype(np.uint8)


def write_videos(folder, repeats):
    """H.264 at 1080p: two seconds of a pan, again and again."""
    scene, clip = textured((2400, 1080)), folder / "clip.mp4"
    with av.open(str(clip), "w") as file:
        stream = file.add_stream("libx264", RATE, {"preset": "veryfast"}, width=1920, height=1080)
        for left in range(0, 2 * RATE * 8, 8):
            pixels = np.ascontiguousarray(scene[:, left : left + 1920])
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode())
    for count in repeats:
        with av.open(str(path := folder / f"{count}.mp4"), "w") as file:
            copy = None
            for number in range(count):
                with av.open(str(clip)) as source:
                    copy = copy or file.add_stream_from_template(source.streams.video[0])
                    for packet in filter(lambda each: each.size, source.demux()):
                        shift = round(2 * number / packet.time_base)
                        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                        packet.stream = copy
                        file.mux(packet)
        yield path


def specs_of(model, scratch):
    """And the folder, for transformers."""
    folder = published.write(model, scratch / model, sparse=True, layers=1)
    return read_source(Source(model=str(folder))).definition.media, folder


def ours(specs, part):
    """Returns the count of values, which both sides must agree on."""
    (item,) = Processors(specs).plan(read_messages(ask("", part))[0].media, 1, CONTEXT)
    return sum(next(iter(inputs.values())).size for inputs in item.tower_batches(1))


def image_case(model, path, scratch):
    specs, folder = specs_of(model, scratch)
    name = "Idefics3" if model.startswith("Smol") else "Qwen2VL"
    name += "ImageProcessor" if HAS_TORCHVISION else "ImageProcessorPil"
    processor = getattr(transformers, name).from_pretrained(folder)

    def theirs():
        return processor(load_image(str(path)), return_tensors="pt")["pixel_values"].numel()

    return partial(ours, specs, {"image": path}), theirs


def video_case(specs, path):
    """transformers is given our frames and our size, since its own would not fit the context."""
    (item,) = Processors(specs).plan(read_messages(ask("", {"video": path}))[0].media, 1, CONTEXT)
    size = {"shortest_edge": 3136, "longest_edge": int(1.02 * np.prod(item.resized_size))}
    processor = transformers.Qwen2VLVideoProcessor(size=size)

    def theirs():
        frames, _ = load_video(str(path), num_frames=item.frames, backend="pyav")
        return processor(frames, return_tensors="pt")["pixel_values_videos"].numel()

    return partial(ours, specs, {"video": path}), theirs


def audio_case(scratch):
    """From samples, since transformers leaves decoding to other libraries."""
    (specs, folder), samples = specs_of("GLM-ASR-Nano", scratch), speech(600)
    processor = transformers.AutoProcessor.from_pretrained(folder)

    def theirs():
        return processor(text="<|pad|>", audio=samples)["input_features"].numel()

    return partial(ours, specs, {"audio": samples}), theirs


def timed(work):
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def compare(name, sides, runs):
    results = [[timed(side) for side in sides] for _ in range(runs + 1)]
    (own, _), (other, _) = results[0]
    own_time, other_time = (statistics.median(run[n][1] for run in results[1:]) for n in (0, 1))
    times = f"{own_time:.2f} s | {other_time:.2f} s | {other_time / own_time:.2f}x"
    print(f"| {name} | {times} | {own / other:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="timed, after one warm-up")
    runs = parser.parse_args().runs
    print(f"transformers uses {'torchvision' if HAS_TORCHVISION else 'Pillow, and no video'}\n")
    print(f"| input | mmexport | transformers | speed-up | values over its |\n{'|---' * 5}|")
    with scratch_folder(None) as scratch:
        Image.fromarray(textured((4000, 3000))).save(jpeg := scratch / "photo.jpg", quality=92)
        for model in ("SmolVLM-256M", "Qwen2-VL-2B"):
            compare(f"12-megapixel JPEG, {model}", image_case(model, jpeg, scratch), runs)
        compare("10 minutes of audio", audio_case(scratch), runs)
        specs, _ = specs_of("Qwen2-VL-2B", scratch)
        minute, ten_minutes = write_videos(scratch, (30, 300))
        if HAS_TORCHVISION:
            compare("60 s of 1080p video", video_case(specs, minute), min(runs, 3))
        for name, path in (("1 minute", minute), ("10 minutes", ten_minutes)):
            release_freed_memory()
            with peak_memory(resident_bytes) as peak:
                _, seconds = timed(partial(ours, specs, {"video": path}))
            print(f"\n{name} of video: {seconds:.1f} s, {peak.bytes / 1e6:.0f} MB more", end="")
    print()


if __name__ == "__main__":
    main()

"""The `encode` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from mmexport.cli_options import (
    Audio,
    BundlePath,
    DecoderBackend,
    Devices,
    Fps,
    Images,
    MaxFrames,
    MediaOptions,
    OneTarget,
    System,
    TowerBackend,
    Videos,
    device_numbers,
)
from mmexport.runtime.errors import MMExportError

EXAMPLE = "Example: mmexport encode smolvlm --image cat.png -o cat.safetensors"


def encode(
    bundle: BundlePath,
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT.safetensors", help="File to write.")
    ],
    prompt: Annotated[str, Option(help="For a model that gives hidden states.")] = "",
    images: Images = None,
    videos: Videos = None,
    audio: Audio = None,
    fps: Fps = None,
    max_frames: MaxFrames = None,
    system: System = None,
    target: OneTarget = None,
    tower_backend: TowerBackend = None,
    decoder_backend: DecoderBackend = None,
    devices: Devices = None,
) -> None:
    """Write the tower's rows, which `run` takes in place of the media, and any hidden states."""
    from mmexport.runtime.bundle import Bundle
    from mmexport.runtime.choosing import Wishes, choose
    from mmexport.runtime.loading import load_model
    from mmexport.runtime.media.embeddings import check_destination, save_arrays
    from mmexport.runtime.messages import read_messages, single_question

    check_destination(output)
    media = MediaOptions(images, videos, audio, fps, max_frames)
    if not prompt and not media.parts:
        raise MMExportError(
            "there is nothing to encode: give --image, --video, --audio or --prompt"
        )
    turns = read_messages(single_question(prompt, media.parts, system))
    opened = Bundle.open(bundle)
    wishes = Wishes(target, tower_backend, decoder_backend, device_numbers(devices))
    chosen = choose(opened, wishes, decoder=opened.manifest.gives_states)
    arrays = load_model(opened, chosen, turns).encode(turns)
    save_arrays(arrays, output)
    print(
        *(f"{name}: {array.dtype} {list(array.shape)}" for name, array in arrays.items()), sep="\n"
    )

"""The request that probes, `verify` and `bench` use when they are given none."""

from collections.abc import Mapping, Sequence

from mmexport.runtime.bundle.preprocessing import MediaSpecs
from mmexport.runtime.inputs.messages import Messages, single_question
from mmexport.runtime.media.processors.audio import sample_audio
from mmexport.runtime.media.processors.image_ops import sample_image

PROMPT = "Describe this image in detail."


def request_or_sample(
    specs: MediaSpecs,
    prompt: str | None,
    media: Sequence[Mapping[str, object]],
    system: str | None = None,
) -> Messages:
    if prompt is not None:
        return single_question(prompt, media, system)
    if specs.audio is None:
        return single_question(PROMPT, media or [{"image": sample_image()}], system)
    samples = sample_audio(specs.audio.sampling_rate)
    return single_question(specs.audio.transcribe, media or [{"audio": samples}], system)

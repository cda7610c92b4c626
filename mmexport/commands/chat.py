"""The `chat` command: a conversation with a bundle in the terminal."""

from typing import Annotated

from typer import Option

from mmexport.commands import options as shared
from mmexport.runtime.errors import MMExportError

CHAT_EXAMPLE = "Example: mmexport chat smolvlm --image invoice.png"


def chat(
    bundle: shared.ModelOrBundle,
    system: shared.System = None,
    images: shared.Images = None,
    pages: shared.Pages = None,
    videos: shared.Videos = None,
    audio: shared.Audio = None,
    fps: shared.Fps = None,
    max_frames: shared.MaxFrames = None,
    allow_partial: shared.AllowPartial = False,
    max_new_tokens: shared.MaxNewTokens = None,
    temperature: shared.Temperature = None,
    top_k: shared.TopK = None,
    repetition_penalty: shared.RepetitionPenalty = None,
    thinking: shared.Thinking = None,
    stats: Annotated[
        bool, Option("--stats", help="Show each answer's token counts and speed.")
    ] = False,
    adapters: shared.Adapters = None,
    prefix_cache: shared.PrefixCache = None,
    target: shared.OneTarget = None,
    tower_backend: shared.TowerBackend = None,
    decoder_backend: shared.DecoderBackend = None,
    devices: shared.Devices = None,
    revision: shared.Revision = None,
) -> None:
    """Talk to a model in the terminal. Ctrl-C stops an answer, and /help lists the commands."""
    from mmexport.commands.conversation import Attachments, Conversation
    from mmexport.commands.repl import Repl
    from mmexport.runtime.bundle.folder import Bundle
    from mmexport.runtime.executor.executor import Executor
    from mmexport.runtime.inputs.messages import read_messages, single_question
    from mmexport.runtime.media.processors.registry import check_kinds
    from mmexport.runtime.sampling.params import Settings, resolve_params

    if len(adapters or ()) > 1:
        raise MMExportError("a conversation takes one --adapter: leave out the others")
    # Read first, so that a bad file is not reported only after a long build.
    attachments = Attachments(fps, max_frames, allow_partial)
    attachments.add({"image": images or [], "video": videos or [], "audio": audio or []}, pages)
    options = shared.load_options(
        target, tower_backend, decoder_backend, devices, adapters, prefix_cache=prefix_cache
    )
    opened = Bundle.open(shared.bundle_for(bundle, revision, options))
    opened.manifest.require_text()
    check_kinds(opened.manifest.media, attachments.media)
    settings = Settings(
        adapter=next(iter(options.adapters), None),
        reasoning_effort=shared.reasoning_effort(thinking),
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        repetition_penalty=repetition_penalty,
    )
    sampling = resolve_params(opened.manifest.sampling, settings)
    model = Executor.load(opened, options)
    if thinking is not None:  # or every message would fail, with no way to change the option
        model.request(read_messages(single_question("Hello", [], system)), sampling)
    Repl(Conversation(model, sampling, system, attachments), stats).run()

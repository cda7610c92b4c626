"""The `run` and `encode` commands, which pass one request or a file of them through a bundle."""

import json
import sys
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from mmexport.commands.options import (
    Adapters,
    AllowPartial,
    AsJson,
    Audio,
    BundlePath,
    Choices,
    DecoderBackend,
    Devices,
    DraftTokens,
    Fps,
    Images,
    JsonSchema,
    Language,
    MaxFrames,
    MaxNewTokens,
    MediaOptions,
    ModelOrBundle,
    OneTarget,
    Pages,
    PrefixCache,
    RepetitionPenalty,
    Revision,
    Seed,
    System,
    Temperature,
    Template,
    Thinking,
    TopK,
    TowerBackend,
    TowerCache,
    TranslateTo,
    Videos,
    bundle_for,
    load_options,
    progress,
    progress_bar,
    reasoning_effort,
)
from mmexport.runtime.errors import MMExportError

if TYPE_CHECKING:
    from mmexport.runtime.executor.executor import Executor
    from mmexport.runtime.result import Answer, Delta
    from mmexport.runtime.serving.batch import OfflineBatch
    from mmexport.runtime.serving.result_file import ResultLine

RUN_EXAMPLE = 'Example: mmexport run smolvlm --image a.png b.jpg --prompt "How do they differ?"'

ENCODE_EXAMPLE = "Example: mmexport encode smolvlm --image cat.png -o cat.safetensors"


def run(
    bundle: ModelOrBundle,
    prompt: Annotated[
        str | None, Option(help="The question. Without one, audio is transcribed.")
    ] = None,
    images: Images = None,
    pages: Pages = None,
    videos: Videos = None,
    audio: Audio = None,
    fps: Fps = None,
    max_frames: MaxFrames = None,
    allow_partial: AllowPartial = False,
    translate_to: TranslateTo = None,
    language: Language = None,
    system: System = None,
    template: Template = None,
    chat_template_kwargs: Annotated[
        str, Option(metavar="JSON", help="The template's variables, as an object.")
    ] = "{}",
    thinking: Thinking = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: Annotated[float | None, Option(help="Draw from this share of probability.")] = None,
    repetition_penalty: RepetitionPenalty = None,
    seed: Seed = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. Repeatable.")] = None,
    json_schema: JsonSchema = None,
    regex: Annotated[str | None, Option(help="Answer with text that this pattern matches.")] = None,
    choice: Choices = None,
    min_p: Annotated[
        float | None, Option(help="Draw only tokens this likely, relative to the best.")
    ] = None,
    num_beams: Annotated[int | None, Option(help="Search with this many beams.")] = None,
    length_penalty: Annotated[
        float | None, Option(help="Above 0, beam search prefers longer answers (1).")
    ] = None,
    logprobs: Annotated[
        int | None, Option(help="Give each token's log-probability, and so many alternatives.")
    ] = None,
    requests: Annotated[
        Path | None, Option(metavar="IN.jsonl", help="Answer each line's chat request.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="OUT.jsonl", help="Their results; resumed.")
    ] = None,
    prefix_cache: PrefixCache = None,
    tower_cache: TowerCache = None,
    draft_tokens: DraftTokens = None,
    adapters: Adapters = None,
    target: OneTarget = None,
    tower_backend: TowerBackend = None,
    decoder_backend: DecoderBackend = None,
    devices: Devices = None,
    revision: Revision = None,
    as_json: AsJson = False,
) -> None:
    """Stream an answer. Sampling defaults come from the checkpoint's generation config."""
    from mmexport.runtime.bundle.folder import Bundle
    from mmexport.runtime.executor.executor import Executor
    from mmexport.runtime.inputs.json_requests import parse_object
    from mmexport.runtime.inputs.messages import read_messages, single_question
    from mmexport.runtime.sampling.params import Settings, resolve_params
    from mmexport.runtime.serving.batch import OfflineBatch

    media = MediaOptions(images, videos, audio, fps, max_frames, allow_partial, pages)
    if requests or output:
        if not (requests and output):
            raise MMExportError("--requests IN.jsonl and -o OUT.jsonl go together")
        if media.parts or (prompt, system, translate_to) != (None, None, None):
            raise MMExportError("with --requests, the prompts and media belong in its lines")
    elif prompt is None and not audio:
        raise MMExportError("give --prompt, --audio to transcribe, or --requests")
    elif len(adapters or ()) > 1:
        raise MMExportError("one question takes one --adapter: several need --requests")
    elif prefix_cache or tower_cache or (logprobs is not None and not as_json):
        raise MMExportError("the caches need --requests, and --logprobs needs that or --json")
    # Read first, so that a bad file is not reported only after a long build.
    turns = [] if requests else read_messages(single_question(prompt, media.parts, system))
    schema = parse_object(json_schema.read_bytes(), str(json_schema)) if json_schema else None
    variables = parse_object(chat_template_kwargs, "--chat-template-kwargs")
    options = load_options(
        target,
        tower_backend,
        decoder_backend,
        devices,
        adapters,
        prefix_cache=prefix_cache,
        tower_cache=tower_cache,
        draft_tokens=draft_tokens,
    )
    opened = Bundle.open(bundle_for(bundle, revision, options, num_beams))
    opened.manifest.require_text()
    settings = Settings(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop or None,
        logprobs=logprobs,
        json_schema=schema,
        chat_template_kwargs=variables,
        reasoning_effort=reasoning_effort(thinking),
        language=language,
        regex=regex,
        choices=choice or None,
        min_p=min_p,
        num_beams=num_beams,
        length_penalty=length_penalty,
        adapter=None if requests else next(iter(options.adapters), None),
    )
    sampling = resolve_params(opened.manifest.sampling, settings)
    if requests and output:
        batch = OfflineBatch(
            requests, output, opened.manifest, sampling, template, options.adapters
        )
        with closing(batch):
            _run_batch(batch, Executor.load(opened, options), output)
    else:
        model = Executor.load(opened, options.without_caches(), turns)
        _print_answer(model.answer(turns, sampling, template, translate_to), as_json)


def _run_batch(batch: "OfflineBatch", model: "Executor", output: Path) -> None:
    if earlier := len(batch.results.records):
        progress(f"{output} has {earlier} of the answers already")
    if replaced := len(batch.results.replaced):
        progress(f"{replaced} answers no longer hold, and move to {batch.results.replaced_path}")
    with progress_bar() as bar:
        task = bar.add_task("answering", total=batch.total, completed=earlier)
        batch.run(model, lambda: bar.advance(task))
    failed = [record for record in batch.results.records if "error" in record]
    cut = [record for record in batch.results.records if record.get("finish_reason") == "length"]
    answers = batch.total - len(failed)
    summary = f"{answers} answers are in {output}, {len(cut)} of them cut off; {len(failed)} failed"
    if cut:
        progress(f"cut off by --max-new-tokens or the bundle's --max-context: lines {_listed(cut)}")
    if failed:
        first = f"line {failed[0]['line']}: {failed[0]['error']:.300}"
        raise MMExportError(f"{summary}; these lines failed: {_listed(failed)} ({first})")
    progress(summary)


def _listed(records: list["ResultLine"]) -> str:
    return ", ".join(
        [str(record["line"]) for record in records[:20]] + ["..."] * (len(records) > 20)
    )


def _print_answer(answer: "Answer", as_json: bool) -> None:
    from mmexport.runtime.result import finish

    if as_json:
        print(json.dumps(asdict(finish(answer))))
        return
    is_reasoning = False

    def show(delta: "Delta") -> None:
        nonlocal is_reasoning
        is_reasoning |= bool(delta.reasoning)
        if is_reasoning:
            print(delta.reasoning, end="\n\n" if delta.text else "", file=sys.stderr, flush=True)
        is_reasoning &= not delta.text
        print(delta.text, end="", flush=True)

    result = finish(answer, show)
    print()
    if result.language:
        progress(f"the language is {result.language}")
    for width, height, frames in result.video_sizes:
        progress(f"the model saw {frames} frames of the video, at {width} x {height}")
    cut = [f"{s.start:.1f}-{s.end:.1f} s" for s in result.segments if s.cut_off]
    if result.finish_reason == "length":
        what = ", ".join(cut) or "the answer"
        progress(f"cut off by --max-new-tokens or the bundle's --max-context: {what}")


def encode(
    bundle: BundlePath,
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT.safetensors", help="File to write.")
    ],
    prompt: Annotated[str, Option(help="For a model that gives hidden states.")] = "",
    images: Images = None,
    pages: Pages = None,
    videos: Videos = None,
    audio: Audio = None,
    fps: Fps = None,
    max_frames: MaxFrames = None,
    allow_partial: AllowPartial = False,
    system: System = None,
    target: OneTarget = None,
    tower_backend: TowerBackend = None,
    decoder_backend: DecoderBackend = None,
    devices: Devices = None,
) -> None:
    """Write the tower's rows, which `run` takes in place of the media, and any hidden states."""
    from mmexport.runtime.bundle.folder import Bundle
    from mmexport.runtime.executor.executor import Executor
    from mmexport.runtime.inputs.messages import read_messages, single_question
    from mmexport.runtime.media.io.embeddings import check_destination, save_arrays

    check_destination(output)
    media = MediaOptions(images, videos, audio, fps, max_frames, allow_partial, pages)
    if not prompt and not media.parts:
        raise MMExportError(
            "there is nothing to encode: give --image, --video, --audio or --prompt"
        )
    turns = read_messages(single_question(prompt, media.parts, system))
    opened = Bundle.open(bundle)
    options = load_options(target, tower_backend, decoder_backend, devices).without_caches()
    arrays = Executor.load(opened, options, turns, opened.manifest.gives_states).encode(turns)
    save_arrays(arrays, output)
    print(
        *(f"{name}: {array.dtype} {list(array.shape)}" for name, array in arrays.items()), sep="\n"
    )

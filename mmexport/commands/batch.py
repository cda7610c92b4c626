"""The `batch` command, which asks one question about each file or page in a folder."""

from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mmexport.commands.options import (
    Adapters,
    AllowPartial,
    Choices,
    DecoderBackend,
    Devices,
    DraftTokens,
    Fps,
    JsonSchema,
    Language,
    MaxFrames,
    ModelOrBundle,
    OneTarget,
    Pages,
    RepetitionPenalty,
    Revision,
    Seed,
    System,
    Template,
    Thinking,
    TowerBackend,
    TranslateTo,
    bundle_for,
    load_options,
    progress,
    progress_bar,
    reasoning_effort,
)
from mmexport.runtime.errors import MMExportError

if TYPE_CHECKING:
    from mmexport.runtime.bundle.manifest import Manifest
    from mmexport.runtime.executor.executor import Executor
    from mmexport.runtime.serving.folder.job import FolderJob
    from mmexport.runtime.serving.folder.tasks import Question, Task

BATCH_EXAMPLE = (
    'Example: mmexport batch smolvlm invoices/ --prompt "Read this invoice." '
    "--fields number,date,total -o invoices.csv"
)

SUBTITLE_SECONDS = 10  # about as much speech as a screen holds, and enough to find a pause in
LEAST_SEGMENT_SECONDS, MOST_SEGMENT_SECONDS = 3, 3600
_MOST_LISTED = 10


def batch(
    bundle: ModelOrBundle,
    paths: Annotated[
        list[str],
        Argument(metavar="PATH", help="Folders, files or quoted patterns, as in 'scans/*.pdf'."),
    ],
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="A .csv or .jsonl file, or a folder that gets a file for each input. Resumed.",
        ),
    ],
    prompt: Annotated[
        str | None, Option(help="The question. Without one, recordings are transcribed.")
    ] = None,
    fields: Annotated[
        str | None, Option(metavar="NAME,...", help="Answer with a text for each of these columns.")
    ] = None,
    json_schema: JsonSchema = None,
    choice: Choices = None,
    output_format: Annotated[
        str | None,
        Option(
            "--format", metavar="FORMAT", help="For a folder: txt (the default), md, srt or vtt."
        ),
    ] = None,
    pages: Pages = None,
    per_file: Annotated[
        bool, Option("--per-file/--per-page", help="Ask about a file's pages together, or each.")
    ] = False,
    fps: Fps = None,
    max_frames: MaxFrames = None,
    allow_partial: AllowPartial = False,
    translate_to: TranslateTo = None,
    language: Language = None,
    segment_seconds: Annotated[
        int | None,
        Option(
            min=LEAST_SEGMENT_SECONDS,
            max=MOST_SEGMENT_SECONDS,
            metavar="N",
            help=f"The longest piece of a transcript ({SUBTITLE_SECONDS} for subtitles).",
        ),
    ] = None,
    system: System = None,
    template: Template = None,
    thinking: Thinking = None,
    max_new_tokens: Annotated[
        int | None,
        Option(help="Longest answer, in tokens. Into a folder, a page's may fill the context."),
    ] = None,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0,
    repetition_penalty: RepetitionPenalty = None,
    seed: Seed = None,
    draft_tokens: DraftTokens = None,
    adapters: Adapters = None,
    target: OneTarget = None,
    tower_backend: TowerBackend = None,
    decoder_backend: DecoderBackend = None,
    devices: Devices = None,
    revision: Revision = None,
) -> None:
    """Ask one question about each PDF page, image, recording or video in a folder."""
    from mmexport.runtime import heap
    from mmexport.runtime.bundle.folder import Bundle
    from mmexport.runtime.executor.executor import Executor
    from mmexport.runtime.inputs.messages import read_messages, single_question
    from mmexport.runtime.media.io.page_ranges import PageRanges
    from mmexport.runtime.sampling.params import Settings, resolve_params
    from mmexport.runtime.serving.folder.discovery import find_files
    from mmexport.runtime.serving.folder.job import FolderJob
    from mmexport.runtime.serving.folder.outputs import TABLES, format_of
    from mmexport.runtime.serving.folder.tasks import Question
    from mmexport.runtime.serving.subtitles import SUBTITLES

    # These come first, so that a mistake is not reported only after a long build.
    kind, files = format_of(output, output_format), find_files(paths)
    schema, wanted = _schema_of(fields, json_schema), PageRanges.parse(pages, "--pages")
    prompt = prompt if prompt and prompt.strip() else None
    if prompt is not None and (kind in SUBTITLES or translate_to or segment_seconds):
        raise MMExportError(
            "subtitles, --translate-to and --segment-seconds need a transcript: leave out --prompt"
        )
    options = load_options(
        target, tower_backend, decoder_backend, devices, adapters, draft_tokens=draft_tokens
    ).without_caches()  # no page is seen twice
    if len(options.adapters) > 1:
        raise MMExportError("one question takes one --adapter")
    opened = Bundle.open(bundle_for(bundle, revision, options))
    manifest = opened.manifest
    manifest.require_text()
    if max_new_tokens is None and kind not in TABLES and prompt is not None:
        max_new_tokens = manifest.limits.max_context  # a dense page takes thousands
    settings = Settings(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        repetition_penalty=repetition_penalty,
        seed=seed,
        json_schema=schema,
        choices=choice or None,
        reasoning_effort=reasoning_effort(thinking),
        language=language,
        adapter=next(iter(options.adapters), None),
    )
    question = Question(
        prompt,
        resolve_params(manifest.sampling, settings),
        system=system,
        template=template,
        adapter=next(iter(options.adapters.values()), None),
        allow_partial=allow_partial,
        pages=wanted,
        joins_pages=per_file,
        fps=fps,
        max_frames=max_frames,
        translate_to=translate_to,
        segment_seconds=segment_seconds or (SUBTITLE_SECONDS if kind in SUBTITLES else None),
    )
    _check_question(question, manifest)
    heap.unmap_large_blocks()
    heap.share_one_heap()
    with progress_bar(transient=True) as bar:
        tracked = bar.track(files, description="reading")
        job = FolderJob(tracked, output, kind, manifest, question)
    with closing(job):
        _introduce(job)
        model = Executor.load(opened, options) if job.unanswered else None
        if model and prompt:  # a bad schema or template would fail every file
            alone = read_messages(single_question(prompt, [], system))
            model.request(alone, question.settings, template)
        _run(job, model)
        _summarise(job, output)


def _schema_of(fields: str | None, file: Path | None) -> dict[str, Any] | None:
    from mmexport.runtime.inputs.json_requests import parse_object

    if fields is None:
        return parse_object(file.read_bytes(), str(file)) if file else None
    if file:
        raise MMExportError("--fields and --json-schema each set the answer's form: keep one")
    names = [name.strip() for name in fields.split(",")]
    if not all(names) or len(set(names)) < len(names):
        raise MMExportError(f"--fields is {fields!r:.80}: name each once, as in number,date,total")
    return {
        "type": "object",
        "properties": {name: {"type": "string"} for name in names},
        "required": names,
        "additionalProperties": False,
    }


def _check_question(question: "Question", manifest: "Manifest") -> None:
    if question.prompt is not None:
        return
    if manifest.media.audio is None:
        raise MMExportError("give --prompt: this model takes no audio, so it cannot transcribe")
    if question.settings.json_schema is not None or question.settings.choices:
        raise MMExportError("--fields, --json-schema and --choice need --prompt")


def _introduce(job: "FolderJob") -> None:
    if job.skipped:
        names = _listed(list(map(str, job.skipped)), ", ")
        progress(f"skipped {_counted(len(job.skipped), 'file')}, not for this model: {names}")
    earlier = sum(task.key is not None for task in job.tasks)
    resumed = f", and {earlier:,} from an earlier run" if earlier else ""
    to_do = _counted(len(job.unanswered), "answer")
    progress(f"{_counted(len(job.inputs), 'file')}: {to_do} to go{resumed}")


def _run(job: "FolderJob", model: "Executor | None") -> None:
    total = len(job.tasks)
    try:
        with progress_bar() as bar:
            task = bar.add_task("answering", total=total, completed=total - len(job.unanswered))
            job.run(model, lambda: bar.advance(task))
    except (KeyboardInterrupt, SystemExit):
        progress(f"stopped with {len(job.unanswered):,} to go: the same command resumes")
        raise
    finally:
        if job.output.notes:
            progress(_listed(job.output.notes, "\n"))


def _summarise(job: "FolderJob", output: Path) -> None:
    summary = job.summary()
    if summary.cut_off:
        by_file = groupby(summary.cut_off, lambda task: task.input)
        places = _listed([_place_of(*tasks) for _, tasks in by_file], "; ")
        progress(f"cut off by --max-new-tokens or the bundle's --max-context: {places}")
    if summary.failed:
        progress(_listed([_failure(task, error) for task, error in summary.failed], "\n"))
    counts = f"{summary.answered:,} answered, {len(summary.cut_off):,} of them cut off"
    line = f"{output}: {counts}; {len(summary.failed):,} failed"
    if summary.failed:
        raise MMExportError(line)
    progress(line)


def _place_of(*tasks: "Task") -> str:
    """A file, with the pages of these tasks if it has several."""
    item, pages = tasks[0].input, _listed([str(task.page) for task in tasks], ", ")
    suffix = f", page{'s' * (len(tasks) > 1)} {pages}" if len(item.tasks) > 1 else ""
    return f"{item.found.path}{suffix}"


def _failure(task: "Task", error: str) -> str:
    return error if str(task.input.found.path) in error else f"{_place_of(task)}: {error}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _listed(texts: list[str], separator: str) -> str:
    """The first few. A file's name may hold control characters, which a terminal would obey."""
    shown = [
        "".join(c if c.isprintable() else ascii(c)[1:-1] for c in t) for t in texts[:_MOST_LISTED]
    ]
    more = len(texts) - len(shown)
    return separator.join(shown + [f"and {more:,} more"] * bool(more))

"""The `serve` and `triton` commands."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mmexport.commands.options import (
    BundlePath,
    DecoderBackend,
    Devices,
    DraftTokens,
    OneTarget,
    PrefixCache,
    TowerBackend,
    TowerCache,
    byte_size,
    load_options,
    needs,
    progress,
)
from mmexport.runtime.errors import MMExportError

SERVE_EXAMPLE = "Example: mmexport serve smolvlm --port 8000"
TRITON_EXAMPLE = "Example: mmexport triton smolvlm -o models --instances 2"
MaxQueue = Annotated[
    int | None, Option(min=0, help="Requests that may wait for the batch (256). More are refused.")
]


def serve(
    bundle: BundlePath,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    api_key: Annotated[
        str | None,
        Option(help="Required of clients, as a bearer token. Default: $MMEXPORT_API_KEY."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        Option(
            metavar="ORIGIN", help="Let in web pages from there, such as http://localhost:3000."
        ),
    ] = None,
    name: Annotated[
        str | None, Option(help="The model's id. Default: the bundle's folder.")
    ] = None,
    max_body_size: Annotated[str, Option(metavar="SIZE", help="Of one request.")] = "64MB",
    max_queue: MaxQueue = None,
    prefix_cache: PrefixCache = None,
    tower_cache: TowerCache = None,
    draft_tokens: DraftTokens = None,
    target: OneTarget = None,
    tower_backend: TowerBackend = None,
    decoder_backend: DecoderBackend = None,
    devices: Devices = None,
) -> None:
    """Answer OpenAI's chat and audio API over HTTP."""
    from mmexport.runtime.bundle.folder import Bundle
    from mmexport.runtime.executor.executor import Executor

    with needs("serve"):
        import python_multipart  # noqa: F401  (fail now if missing, not at the first upload)

        from mmexport.runtime.serving.openai.app import create_app
        from mmexport.runtime.serving.openai.origins import read_origin
        from mmexport.runtime.serving.openai.server import reserve, serve
    if api_key is None:  # Typer would take an empty variable for no key, and leave the server open
        api_key = os.environ.get("MMEXPORT_API_KEY")
    if api_key is not None and not api_key.strip():
        raise MMExportError("--api-key or MMEXPORT_API_KEY is empty: give a key, or leave it out")
    max_body = byte_size("--max-body-size", max_body_size)
    origins = [read_origin(each) for each in allow_origin or ()]
    options = load_options(
        target,
        tower_backend,
        decoder_backend,
        devices,
        max_queue=max_queue,
        prefix_cache=prefix_cache,
        tower_cache=tower_cache,
        draft_tokens=draft_tokens,
    )
    opened = Bundle.open(bundle)
    opened.manifest.require_text()
    with reserve(host, port) as server:
        model = Executor.load(opened, options)
        model.prepare()
        app = create_app(model, name or bundle.resolve().name, api_key, max_body, origins)
        serve(app, server)


def triton(
    output: Annotated[
        Path, Option("--output", "-o", metavar="REPO", help="A model repository, new or not.")
    ],
    bundle: Annotated[
        Path | None,
        Argument(metavar="BUNDLE", help="Leave it out to serve an earlier --version again."),
    ] = None,
    name: Annotated[str | None, Option(help="The model's. Default: the bundle's folder.")] = None,
    version: Annotated[int | None, Option(min=1, help="Default: the next.")] = None,
    instances: Annotated[
        int | None, Option(min=1, help="Copies of the model. Default: as many as --devices hold.")
    ] = None,
    devices: Annotated[
        str | None, Option(metavar="0,1", help="GPUs, which are shared out among the instances.")
    ] = None,
    native_tower: Annotated[
        bool, Option("--native-tower", help="Run the tower once, on a backend of Triton's own.")
    ] = False,
    max_queue: MaxQueue = None,
    prefix_cache: PrefixCache = None,
    tower_cache: TowerCache = None,
    draft_tokens: DraftTokens = None,
    target: OneTarget = None,
    tower_backend: TowerBackend = None,
    decoder_backend: DecoderBackend = None,
) -> None:
    """Add a bundle to a Triton model repository, and print the commands that serve it."""
    from mmexport.runtime.bundle.folder import Bundle

    with needs("engines"):
        from mmexport.export.triton import repository
        from mmexport.export.triton.deployment import TritonOptions
    load = load_options(
        target,
        tower_backend,
        decoder_backend,
        devices,
        max_queue=max_queue,
        prefix_cache=prefix_cache,
        tower_cache=tower_cache,
        draft_tokens=draft_tokens,
    )
    options = TritonOptions(load, instances, native_tower)
    if bundle is not None:
        name = repository.default_name(bundle) if name is None else name
        commands = repository.add_version(
            Bundle.open(bundle), output, name, version, options, progress
        )
        print(*commands, sep="\n")
    elif name is None or version is None or options != TritonOptions():
        raise MMExportError("give a BUNDLE, or else only the --name and --version to serve again")
    else:
        repository.serve_version(output, name, version, progress)

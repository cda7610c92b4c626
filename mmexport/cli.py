"""The command line. Imports are local, so `--help` is quick and a command needs only its own."""

import io
import logging
import signal
import sys
from typing import Annotated

import typer
from typer import Option

from mmexport import __version__, cli_build, cli_encode, cli_examine, cli_run, cli_serve
from mmexport.cli_options import (
    spread_files,
)
from mmexport.runtime.errors import MMExportError

app = typer.Typer(
    help="Export a multimodal LLM to ONNX and TensorRT, check it against its source, and run it.",
    epilog="Example: mmexport run HuggingFaceTB/SmolVLM-256M-Instruct --image cat.png "
    '--prompt "What is this?"',
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mmexport {__version__}")
        raise typer.Exit


app.command(epilog=cli_build.EXAMPLE)(cli_build.build)
app.command(epilog=cli_run.EXAMPLE)(cli_run.run)
app.command(epilog=cli_serve.SERVE_EXAMPLE)(cli_serve.serve)
app.command(epilog=cli_serve.TRITON_EXAMPLE)(cli_serve.triton)
app.command(epilog=cli_encode.EXAMPLE)(cli_encode.encode)
app.command(epilog=cli_examine.VERIFY_EXAMPLE)(cli_examine.verify)
app.command(epilog=cli_examine.INSPECT_EXAMPLE)(cli_examine.inspect)
app.command(epilog=cli_examine.BENCH_EXAMPLE)(cli_examine.bench)
app.command(epilog=cli_examine.DOCTOR_EXAMPLE)(cli_examine.doctor)


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print it and exit.")
    ] = False,
) -> None:
    """Holds the options that come before a command."""


def main() -> None:
    # So that a terminated build removes its temporary files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a legacy code page lacks most characters
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    if "--help" not in sys.argv:
        from mmexport.runtime.media.limits import lift_pillows_limit

        lift_pillows_limit()
    logger = logging.getLogger("mmexport")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        app(spread_files(sys.argv[1:]), prog_name="mmexport")
    except (MMExportError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)

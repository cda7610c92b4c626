"""The command line. Lazy imports keep `--help` quick, and each command's dependencies separate."""

import io
import logging
import signal
import sys
from typing import Annotated

import typer
from typer import Option

from mmexport import __version__
from mmexport.commands import batch, build, chat, diagnose, run, serve
from mmexport.commands.options import printable, spread_files
from mmexport.runtime.errors import MMExportError

app = typer.Typer(
    help="Export a multimodal LLM to ONNX and TensorRT, check it against its source, and run it.",
    epilog="Example: mmexport run HuggingFaceTB/SmolVLM-256M-Instruct --image invoice.png "
    '--prompt "What is the invoice number?"',
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mmexport {__version__}")
        raise typer.Exit


app.command(epilog=build.BUILD_EXAMPLE)(build.build)
app.command(epilog=run.RUN_EXAMPLE)(run.run)
app.command(epilog=batch.BATCH_EXAMPLE)(batch.batch)
app.command(epilog=chat.CHAT_EXAMPLE)(chat.chat)
app.command(epilog=serve.SERVE_EXAMPLE)(serve.serve)
app.command(epilog=serve.TRITON_EXAMPLE)(serve.triton)
app.command(epilog=run.ENCODE_EXAMPLE)(run.encode)
app.command(epilog=diagnose.VERIFY_EXAMPLE)(diagnose.verify)
app.command(epilog=diagnose.INSPECT_EXAMPLE)(diagnose.inspect)
app.command(epilog=diagnose.BENCH_EXAMPLE)(diagnose.bench)
app.command(epilog=diagnose.DOCTOR_EXAMPLE)(diagnose.doctor)


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print it and exit.")
    ] = False,
) -> None:
    """Holds the options that come before a command."""


def main() -> None:
    # Exit by exception on SIGTERM, so that a terminated build removes its temporary files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a legacy code page lacks most characters
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    if "--help" not in sys.argv:
        from mmexport.runtime.media.io.sources import lift_pillows_limit

        lift_pillows_limit()
    logger = logging.getLogger("mmexport")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        app(spread_files(sys.argv[1:]), prog_name="mmexport")
    except (MMExportError, OSError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(1)

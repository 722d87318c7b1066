"""The `haloconv` command. It exits with 0 if all is well, 1 for a wrong result, and 2 if it could not do the job."""

import io
import sys
import traceback
from collections.abc import Sequence

import typer
from rich.text import Text

from haloconv._cli import bench, check, explain, export, info, tune
from haloconv._cli.console import stderr
from haloconv._core.errors import ArgumentError, BackendError

app = typer.Typer(
    help="Time, check, tune, explain and export haloconv's convolutions.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in bench.bench, check.check, tune.tune, explain.explain, export.export, info.info:
    app.command()(_command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command, and turns what a user can put right into one line and exit status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack the letters of a user's names
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(args=arguments, prog_name="haloconv")
    except Exception as error:
        if not _is_foreseen(error):
            traceback.print_exc()
        stderr.print(Text("error: ", "bold red").append(str(error) or type(error).__name__))
        sys.exit(2)


def _is_foreseen(error: Exception) -> bool:
    out_of_memory = (torch.OutOfMemoryError,) if (torch := sys.modules.get("torch")) else ()
    kinds = ArgumentError, BackendError, MemoryError, OSError, *out_of_memory
    return isinstance(error, kinds) or "DefaultCPUAllocator" in str(error)  # PyTorch's has no class on the host

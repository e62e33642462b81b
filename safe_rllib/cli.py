"""The `safe-rllib` command."""

import os
import sys
from typing import Optional, Tuple

import click

from safe_rllib.demo.faults import FAULTS
from safe_rllib.demo.race import race
from safe_rllib.doctor import checkpoint, log, packages
from safe_rllib.shims.state._folder import Folder


@click.group()
def main() -> None:
    """Makes Ray RLlib safe to leave running."""


@main.command()
@click.argument("fault", default="nan-gradient", type=click.Choice(list(FAULTS)))
@click.option("--iterations", default=24, show_default=True, type=click.IntRange(min=1))
def demo(fault: str, iterations: int) -> None:
    """Train one faulty job on stock RLlib and under safe_config(), side by side."""
    race(fault, iterations)


@main.command(context_settings={"allow_interspersed_args": False})
@click.argument("script", type=click.Path(exists=True))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(script: str, arguments: Tuple[str, ...]) -> None:
    """Run an unedited Python script under the guards."""
    # A fresh interpreter, so that interrupts and errors end the script as they would without click.
    os.execv(sys.executable, [sys.executable, "-m", "safe_rllib.script", script, *arguments])


@main.command()
@click.argument("path", required=False, type=click.Path(exists=True, resolve_path=True))
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def doctor(path: Optional[str], as_json: bool) -> None:
    """Examine the installed packages, or PATH: a checkpoint's folder or a log file.

    A checkpoint is unpickled, as RLlib does it, so examine only those that you trust.
    The exit code is 0 if no problem was found, and 1 otherwise.
    """
    if path is None:
        report = packages.examine()
    else:
        report = checkpoint.examine(Folder(path)) if os.path.isdir(path) else log.examine(path)
    click.echo(report.as_json() if as_json else report.as_text())
    sys.exit(int(bool(report.problems)))

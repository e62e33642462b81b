"""The `safe-rllib` command."""

import os
import sys
from typing import Tuple

import click

from safe_rllib.demo.faults import FAULTS
from safe_rllib.demo.race import race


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

"""The `safe-rllib` command."""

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

"""The program: its commands and its exit statuses."""

import os
import sys
import warnings
from typing import Any

import typer
from typer.core import TyperCommand

from avalanche_isolation._errors import IsolationError
from avalanche_isolation.cli.audit import audit
from avalanche_isolation.cli.data import data
from avalanche_isolation.cli.evaluate import evaluate
from avalanche_isolation.cli.export import export
from avalanche_isolation.cli.forget import forget
from avalanche_isolation.cli.inspect import inspect
from avalanche_isolation.cli.learn import learn
from avalanche_isolation.cli.list_names import list_names
from avalanche_isolation.cli.merge import merge
from avalanche_isolation.cli.output import say
from avalanche_isolation.cli.predict import predict
from avalanche_isolation.cli.rename import rename
from avalanche_isolation.cli.report import report
from avalanche_isolation.cli.run import run


class _Command(TyperCommand):
    """Shows an option under its ``rich_help_panel``, which plain help ignores."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[Any]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usual = f"{parameter.param_type_name.title()}s"
                title = getattr(parameter, "rich_help_panel", None) or usual
                sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


app = typer.Typer(
    help="Train one model on many tasks, or compare continual-learning methods.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    learn,
    predict,
    evaluate,
    audit,
    inspect,
    rename,
    forget,
    merge,
    export,
    run,
    report,
):
    app.command(cls=_Command)(command)
app.command("list")(list_names)
app.command()(data)


def main() -> None:
    """Exit with 1 if a run failed, and with 2 for input that was refused."""
    # Importing Avalanche warns about an optional solver, here and in every worker.
    quiet = "no QP solver found"
    warnings.filterwarnings("ignore", quiet)
    os.environ.setdefault("PYTHONWARNINGS", f"ignore:{quiet}")
    try:
        app(prog_name="avalanche-isolation")
    except IsolationError as error:
        say(f"Error: {error}", stderr=True)
        sys.exit(2)
    except OSError as error:
        say(f"Error: {error}", stderr=True)
        sys.exit(1)

"""The `tlstore` command."""

import io
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import click

import tlstore
from tlstore.cli import demo, inspect, maintain, queue, show, transfer
from tlstore.cli.terminal import STORE_PATH, Exit, warn
from tlstore.storage.engine import blame

_EXITS = (
    (tlstore.InvalidInput, Exit.USAGE),
    (tlstore.NotFound | tlstore.SessionDeleted, Exit.NOT_FOUND),
    (tlstore.Conflict | tlstore.Timeout, Exit.BUSY),
    (tlstore.Error, Exit.STORAGE),
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        # Left to click, both would end with the code of an ordinary failure.
        try:
            code = super().invoke(ctx)
            sys.stdout.flush()
        except KeyboardInterrupt:
            return Exit.INTERRUPTED
        except BrokenPipeError:
            _discard_output()
            return Exit.PIPE_CLOSED
        except Exception as error:
            # A stored value may be used long after it was read, such as a time that is being formatted.
            if STORE_PATH in ctx.meta and not isinstance(error, tlstore.Error) and blame.may_be_damage(error):
                with tlstore.open(ctx.meta[STORE_PATH], readonly=True) as repo:
                    if (failure := repo._access.database.translated(error)) is not None:
                        raise failure from error
            raise
        return code


def _discard_output() -> None:
    """Keep Python from failing again when it flushes standard output at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@click.group(
    cls=_Commands,
    commands=[
        *(inspect.ls, show.show, inspect.search, inspect.usage, inspect.stats, maintain.check, transfer.backup),
        transfer.restore,
        transfer.recover,
        *(maintain.prune, maintain.scrub, maintain.rm, maintain.erase, transfer.import_, transfer.export, demo.demo),
        queue.queue,
        queue.work,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(tlstore.__version__, prog_name="tlstore")
def commands() -> None:
    """Look at, search, move and clean up a store of agent sessions."""


def run(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code. A failure is one line on standard error."""
    try:
        return int(commands.main(arguments, "tlstore", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return Exit.USAGE
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        advice = "" if context is None else f" (see `{context.command_path} --help`)"
        warn(" ".join(error.format_message().split()) + advice)
        return Exit.USAGE
    except tlstore.Error as error:
        warn(error)
        return next(code for kind, code in _EXITS if isinstance(error, kind))
    except OSError as error:
        warn(error)
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
        return Exit.STORAGE


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    sys.exit(run())

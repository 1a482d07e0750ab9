"""The `tlstore` command."""

import errno
import io
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import click

import tlstore
from tlstore.cli import demo, inspect, maintain, queue, show, transfer, ui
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
        except Exception as error:
            if _is_closed_pipe(error):
                _discard_output()
                return Exit.PIPE_CLOSED
            # A stored value may be used long after it was read, such as a time that is being formatted.
            if STORE_PATH in ctx.meta and not isinstance(error, tlstore.Error) and blame.may_be_damage(error):
                with tlstore.open(ctx.meta[STORE_PATH], readonly=True) as repo:
                    if (failure := repo._access.database.translated(error)) is not None:
                        raise failure from error
            raise
        return code


def _is_closed_pipe(error: Exception) -> bool:
    """Windows calls a write to one an invalid argument, as it does a bad file name."""
    if os.name == "nt" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None
    return isinstance(error, BrokenPipeError)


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
        ui.ui,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(tlstore.__version__, prog_name="tlstore")
def commands() -> None:
    """Look at, search, move and clean up a store of agent sessions."""


def run(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code. A failure is one line on standard error."""
    try:
        return int(commands.main(arguments, "tlstore", standalone_mode=False, windows_expand_args=False) or 0)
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
    if getattr(sys, "frozen", False):  # The processes of `demo` and `work` then start as this same program.
        import multiprocessing

        multiprocessing.freeze_support()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Windows would give a pipe or file its legacy code page, which lacks most of Unicode.
            stream.reconfigure(encoding="utf-8" if os.name == "nt" else None, errors="replace")
    sys.exit(run())

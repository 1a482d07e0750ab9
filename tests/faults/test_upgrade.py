"""An upgrade from format 1 that is cut short loses nothing."""

import contextlib
import itertools
import random
import shutil
import sqlite3

import pytest

import tlstore
from tests.faults.children import CAN_FORK, Child
from tests.faults.disk import Disk, Event, Platter
from tests.format.sample import FOLDER
from tests.killing import die
from tlstore.storage import schema

OLD = FOLDER / "format-1.db"


def extend_the_upgrade(monkeypatch):
    """One more step, which writes many pages from Python."""

    def backfill(tx):
        tx.run_many("INSERT INTO later VALUES (?)", [("x" * 3000,)] * 4)

    monkeypatch.setattr(schema, "LADDER", (*schema.LADDER, ("CREATE TABLE later (x)", backfill)))
    # A close would go on to drop the old search index, in transactions of its own.
    monkeypatch.setattr("tlstore.maintenance.leftovers.remove_before_close", lambda _: None)


@pytest.fixture(autouse=True)
def _extended(monkeypatch):
    extend_the_upgrade(monkeypatch)


def dump(path):
    """The format and every row, as SQLite's own reader finds them."""
    with contextlib.closing(sqlite3.connect(path)) as connection:
        names = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT IN ('search', 'settings')"
        tables = [name for (name,) in connection.execute(names)]
        rows = {name: connection.execute(f"SELECT * FROM {name}").fetchall() for name in tables}
        return connection.execute("PRAGMA user_version").fetchone(), rows


@pytest.fixture
def old_and_new(tmp_path_factory):
    path = shutil.copy(OLD, tmp_path_factory.mktemp("model"))
    old = dump(path)
    tlstore.open(path).close()
    return old, dump(path)


def assert_whole(path, old_and_new):
    """Returns the format that was found."""
    found = dump(path)
    assert found in old_and_new
    tlstore.open(path, durability="process").close()
    assert dump(path) == old_and_new[1]
    return found[0]


def test_a_kill_at_each_write_of_an_upgrade_leaves_one_format_whole(tmp_path, old_and_new):
    def upgrade(path, number):
        if not CAN_FORK:
            extend_the_upgrade(pytest.MonkeyPatch())
        with Disk(tmp_path) as disk:
            disk.fault = lambda _: len(disk.events) == number and die()
            tlstore.open(path).close()

    formats = set()
    for number in itertools.count(step=1 if CAN_FORK else 13):  # Without fork, each child takes seconds to start.
        path = shutil.copy(OLD, tmp_path / f"{number}.db")
        with Child(upgrade, path, number) as child, contextlib.suppress(EOFError):
            child.result()
            break
        formats.add(assert_whole(path, old_and_new))
    assert len(formats) == 2


def test_power_loss_at_each_write_of_an_upgrade_leaves_one_format_whole(path, disk, tmp_path_factory, old_and_new):
    shutil.copy(OLD, path)
    platter, image, formats = Platter(), tmp_path_factory.mktemp("image"), set()
    for event in (Event("write", path.name, 0, path.read_bytes()), Event("sync", path.name)):
        platter.apply(event)
    tlstore.open(path).close()
    for seed, event in enumerate(disk.events):
        platter.apply(event)
        platter.cut_power(image, random.Random(seed))
        formats.add(assert_whole(image / path.name, old_and_new))
    assert len(formats) == 2

import pytest

import tlstore
from tests.control.probes import race, rows, run_until_killed


def tasks_of(repo, id):
    session = repo.load_control_plane(id)
    return session.tasks, session.task_version


def test_the_version_must_rise_and_a_retry_writes_nothing(store, path):
    assert tasks_of(store, "s") == ([], 0)
    store.tasks.set("s", ["plan"], 3)
    before = rows(path)
    store.tasks.set("s", ["plan"], 3)
    for version in (2, 3):
        with pytest.raises(tlstore.Conflict, match="does not rise"):
            store.tasks.set("s", ["other"], version)
    assert rows(path) == before
    assert tasks_of(store, "s") == (["plan"], 3)


def test_a_stale_save_leaves_the_tasks_alone_and_picks_them_up(store):
    stale = store.load("s")
    store.tasks.set("s", ["plan"], 1)
    stale.title = "Trip"
    store.save(stale)
    assert (stale.tasks, stale.task_version) == tasks_of(store, "s") == (["plan"], 1)


@pytest.mark.parametrize("field", ["tasks", "task_version", "permission", "child_wait", "questions", "loop"])
def test_assigning_a_guarded_field_names_the_call_to_use(store, field):
    with pytest.raises(tlstore.InvalidInput, match=r"changed only by repo\.\w+\.\w+"):
        setattr(store.load("s"), field, None)


@pytest.mark.parametrize(("version", "expected"), [(0, [1]), (1, [2]), (1, [True]), (1, [1.0])])
def test_compare_and_set_needs_both_the_version_and_the_exact_list(store, version, expected):
    store.tasks.set("s", [1], 1)
    assert store.tasks.compare_and_set("s", version, expected, ["new"], 2) is False
    assert tasks_of(store, "s") == ([1], 1)


def test_of_task_updates_from_one_base_one_wins(store, path, spawn):
    said = race(spawn, path, "print(repo.tasks.compare_and_set('a', 0, [], [me], 1, shared_id='s'))")
    assert sorted(said) == ["False", "False", "False", "True"]
    assert tasks_of(store, "a") == tasks_of(store, "s") == ([str(said.index("True"))], 1)


@pytest.mark.parametrize("moved", ["a", "s"])
def test_a_paired_task_update_lands_only_if_both_sessions_match(store, path, moved):
    store.tasks.set(moved, ["moved"], 1)
    before = rows(path)
    assert store.tasks.compare_and_set("a", 0, [], ["new"], 2, shared_id="s") is False
    assert rows(path) == before


def test_a_root_may_be_its_own_shared_session(store):
    assert store.tasks.compare_and_set("s", 0, [], ["new"], 1, shared_id="s") is True
    assert tasks_of(store, "s") == (["new"], 1)


def test_a_paired_update_killed_between_its_halves_changes_neither(store, path, spawn):
    source = """
        from tlstore.control import tasks
        store_one = tasks._store
        tasks._store = lambda *arguments: (store_one(*arguments), die())
        repo.tasks.compare_and_set("a", 0, [], ["x" * 4_000_000], 1, shared_id="s")
    """
    run_until_killed(spawn, path, source)
    assert tasks_of(store, "a") == tasks_of(store, "s") == ([], 0)
    assert store.tasks.compare_and_set("a", 0, [], ["new"], 1, shared_id="s")

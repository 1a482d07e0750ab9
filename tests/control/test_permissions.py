import pytest

import tlstore
from tests.control.probes import hear, program, rows
from tests.messages import contents, user
from tlstore import PermissionSeed


def test_a_mode_revoked_mid_run_stays_revoked_when_the_run_saves(store, path, spawn):
    store.permissions.set_mode("s", "bypass")
    with store.acquire("s", "run") as run:
        session = run.load("s")
        assert hear(spawn(program("print(repo.permissions.set_mode('s', 'ask').revision)"), path)) == "2"
        for save in (run.save, run.checkpoint, run.save_control_plane, run.finalize):
            stale = session.copy()
            stale.metadata[save.__name__] = True
            save(stale)
            assert stale.permission.effective_mode == store.load("s").permission.effective_mode == "ask"


def test_a_report_against_an_old_posture_or_another_mode_conflicts(store, path):
    old = store.permissions.set_mode("s", "bypass")
    new = store.permissions.set_mode("s", "ask")
    before = rows(path)
    for revision, mode in [(old.revision, "bypass"), (old.revision, "ask"), (None, "ask"), (new.revision, "bypass")]:
        with pytest.raises(tlstore.Conflict):
            store.permissions.record_activation("s", revision, PermissionSeed(mode))
    assert rows(path) == before


def test_the_store_allocates_the_revision_and_time_of_a_report(store):
    host = store.permissions.set_mode("s", "ask")
    remote = host._replace(executor_mapping={"shell": "sandbox"}, revision=99, recorded_at=1.0)
    recorded = store.permissions.record_activation("s", host.revision, remote)
    assert recorded == store.load("s").permission
    assert (recorded.executor_mapping, recorded.revision) == ({"shell": "sandbox"}, host.revision + 1)
    assert recorded.recorded_at >= host.recorded_at


def test_a_report_that_gives_only_a_mapping_does_not_widen_the_effective_mode(store):
    host = store.permissions.set_mode("s", "bypass", effective_mode="ask", policy_revision=7)
    recorded = store.permissions.record_activation("s", host.revision, PermissionSeed("bypass", executor_mapping="vm"))
    assert recorded[:4] == ("bypass", "ask", "vm", 7)


def test_a_warm_worker_does_not_keep_the_last_runs_posture(store):
    warm = store.load("s")
    store.permissions.seed_activation(warm, PermissionSeed("bypass", "bypass", {"shell": "host"}, 3))
    receipt = store.inbox.deliver("s", user("admitted"), message_id="m")
    store.inbox.admit(store.load("s"))
    warm.messages.append(user("second run"))
    store.permissions.seed_activation(warm, {"requested_mode": "ask"})
    assert warm.permission[:5] == store.load("s").permission[:5] == ("ask", "ask", None, None, 2)
    assert contents(store.load("s").messages) == ["admitted", "second run"]
    assert store.inbox.deliver("s", user("admitted"), message_id="m") == receipt


def test_setting_the_same_mode_again_keeps_the_revision(store):
    assert store.permissions.set_mode("s", "ask") == store.permissions.set_mode("s", "ask")


ROUTES = {
    "record": lambda run, seed: run.permissions.record_activation("s", run.load("s").permission.revision, seed),
    "seed": lambda run, seed: run.permissions.seed_activation(run.load("s"), seed),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("host_acts", ["before the run", "during the run"])
def test_a_worker_changes_only_the_mapping_of_the_hosts_posture(store, path, route, host_acts):
    def restrict():
        store.permissions.set_mode("s", "ask", effective_mode="read-only", policy_revision=7)

    store.permissions.seed_activation(store.load("s"), PermissionSeed("ask", "read-only", None, 7))
    if host_acts == "before the run":
        restrict()
    with store.acquire("s", "run") as run:
        if host_acts == "during the run":
            restrict()
        before = rows(path)
        for seed in (PermissionSeed("bypass"), PermissionSeed("ask", "bypass"), PermissionSeed("ask", None, None, 3)):
            with pytest.raises(tlstore.Conflict, match="only its executor mapping"):
                ROUTES[route](run, seed)
        assert rows(path) == before
        ROUTES[route](run, PermissionSeed("ask", executor_mapping="vm"))
    assert store.load("s").permission[:4] == ("ask", "read-only", "vm", 7)


def test_each_run_seeds_over_the_last_runs_posture_once(store):
    for mode in ("bypass", "ask"):
        with store.acquire("s", "run") as run:
            for _ in range(2):
                ROUTES["seed"](run, PermissionSeed(mode))
            with pytest.raises(tlstore.Conflict):
                ROUTES["seed"](run, PermissionSeed("other"))
        assert store.load("s").permission.effective_mode == mode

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

import os
import sys
import tempfile

import pytest

import tlstore
from tlstore import cli
from tlstore.storage.locks import mounts


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Adds a line to a mount table in which a local root, number 1, comes last."""
    if sys.platform != "linux":
        pytest.skip("only Linux has the mount table")
    table = tmp_path / "mountinfo"
    monkeypatch.setattr(mounts, "MOUNT_TABLE", str(table))
    lines = []

    def add(point, kind, parent=1, source="source"):
        number = len(lines) + 2
        lines.append(f"{number} {parent} 0:{number} / {point} rw shared:1 - {kind} {source} rw\n")
        table.write_bytes(os.fsencode("".join(lines) + "1 0 8:1 / / rw - ext4 /dev/sda rw\n"))
        return number

    return add


@pytest.mark.parametrize("kind", ["nfs", "nfs4", "cifs", "smb3", "9p", "virtiofs", "fuse.sshfs", "ceph"])
def test_a_missing_file_on_a_network_mount_names_the_type(mount, kind):
    mount("/shares/a", kind)
    assert mounts.network_filesystem("/shares/a/new/agent.db") == kind


@pytest.mark.parametrize("kind", ["xfs", "tmpfs", "overlay", "fuseblk", "fuse", "fuse.fuse-overlayfs"])
def test_a_local_mount_inside_a_network_one_is_accepted(mount, kind):
    mount("/shares/local", kind, parent=mount("/shares", "nfs"))
    assert mounts.network_filesystem("/shares/local/agent.db") is None
    assert mounts.network_filesystem("/shares/localish/agent.db") == "nfs"


def test_the_top_of_stacked_mounts_counts(mount):
    mount("/shares", "nfs4", parent=mount("/shares", "autofs"))
    assert mounts.network_filesystem("/shares/agent.db") == "nfs4"


def test_a_mount_hidden_by_another_does_not_count(mount):
    mount("/shares/a", "nfs")
    mount("/shares", "tmpfs")
    assert mounts.network_filesystem("/shares/a/agent.db") is None


def test_a_file_that_is_its_own_network_mount_is_recognised(mount):
    mount("/shares/agent.db", "virtiofs")
    assert mounts.network_filesystem("/shares/agent.db") == "virtiofs"


def test_mount_points_may_hold_any_byte(mount):
    mount("/my\\040files\\134\udcff", "cifs")
    assert mounts.network_filesystem("/my files\\\udcff/agent.db") == "cifs"


def test_links_and_relative_paths_are_resolved(mount, tmp_path, monkeypatch):
    mount("/shares", "nfs")
    (tmp_path / "link").symlink_to("/shares")
    monkeypatch.chdir(tmp_path)
    assert mounts.network_filesystem("link/agent.db") == "nfs"
    assert mounts.network_filesystem("agent.db") is None


def test_without_a_mount_table_nothing_is_refused(mount):
    assert mounts.network_filesystem("/shares/agent.db") is None


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the mount table")
def test_the_real_mount_table_is_understood(monkeypatch):
    monkeypatch.setattr(mounts, "_NETWORK_TYPES", {"proc"})
    assert mounts.network_filesystem("/proc/agent.db") == "proc"


@pytest.mark.parametrize("source", ["blobfuse2", "mountpoint-s3"])
def test_a_plain_fuse_mount_is_known_by_its_source(mount, source):
    mount("/bucket", "fuse", source=source)
    assert mounts.network_filesystem("/bucket/agent.db") == f"fuse.{source}"


@pytest.fixture(params=["listed", "real"])
def remote(request, tmp_path):
    """A store's path on a network drive."""
    if request.param == "listed":
        request.getfixturevalue("mount")(tmp_path.resolve(), "9p")
        yield str(tmp_path / "agent.db")
    elif drive := os.environ.get("TLSTORE_TEST_NETWORK_DRIVE"):
        with tempfile.TemporaryDirectory(dir=drive) as folder:
            yield os.path.join(folder, "agent.db")
    else:
        pytest.skip("no network drive; set TLSTORE_TEST_NETWORK_DRIVE")


def test_a_network_drive_is_refused_unless_an_argument_or_the_environment_allows_it(remote, monkeypatch, capsys):
    with pytest.raises(tlstore.Unsupported, match="network mount"):
        tlstore.open(remote)
    assert not os.path.exists(remote)
    tlstore.open(remote, allow_network_mount=True).close()
    assert cli.run(["check", remote]) == 5
    assert "TLSTORE_ALLOW_NETWORK_MOUNT=1" in capsys.readouterr().err
    monkeypatch.setenv("TLSTORE_ALLOW_NETWORK_MOUNT", "1")
    assert cli.run(["check", remote]) == 0

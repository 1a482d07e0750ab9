"""Finds mounts on which SQLite's write-ahead log is unsafe.

WAL needs every process to share memory and locks through one kernel. A filesystem that another
machine, or a virtual machine's host, also serves cannot promise that.
"""

import os
import sys
from typing import NamedTuple

from tlstore.storage.locks._drives import remote_kind

MOUNT_TABLE = "/proc/self/mountinfo"

# FUSE types are listed without their "fuse." prefix. Those of type "fuse" alone are known by their source.
_NETWORK_TYPES = frozenset(
    {
        *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "coda", "ncpfs", "davfs", "sshfs", "curlftpfs"),
        *("9p", "virtiofs", "vboxsf", "vmhgfs", "vmhgfs-fuse", "prl_fs", "drvfs"),
        *("grpcfuse", "osxfs", "fakeowner"),
        *("ceph", "ceph-fuse", "glusterfs", "lustre", "gpfs", "beegfs", "gfs2", "ocfs2", "pvfs2", "juicefs"),
        *("s3fs", "gcsfuse", "goofys", "blobfuse", "blobfuse2", "mountpoint-s3", "rclone", "gvfsd-fuse"),
    }
)


class _Mount(NamedTuple):
    id: str
    parent: str
    point: str
    type: str


def network_filesystem(path: str) -> str | None:
    """The type of the network filesystem that holds `path`, which need not exist. None if it is local."""
    # Resolved first, since that makes an automounter put its mount in the table.
    resolved = os.path.realpath(path)
    if sys.platform != "linux":
        return remote_kind(os.fsencode(os.path.dirname(resolved)))
    try:
        with open(MOUNT_TABLE, "rb", buffering=0) as file:
            table = os.fsdecode(file.read())
    except OSError:
        return None
    if _NETWORK_TYPES.isdisjoint(table.replace("fuse.", "").split()):
        return None
    mount = _visible(_mounts_above(resolved, table))
    return mount.type if mount and mount.type.removeprefix("fuse.") in _NETWORK_TYPES else None


def _mounts_above(path: str, table: str) -> list[_Mount]:
    for character in "\\ \t\n":
        path = path.replace(character, f"\\{ord(character):03o}")
    path += "/"
    mounts = []
    for line in table.split("\n"):
        fields = line.split(" ", 5)
        if len(fields) == 6 and path.startswith(point := fields[4].rstrip("/") + "/"):
            kind, _, rest = fields[5].partition(" - ")[2].partition(" ")
            if kind == "fuse":
                kind += "." + rest.partition(" ")[0]
            mounts.append(_Mount(fields[0], fields[1], point, kind))
    return mounts


def _visible(mounts: list[_Mount]) -> _Mount | None:
    """Follows the mounts as a path lookup does: the first one met hides its deeper siblings."""
    ids = {mount.id for mount in mounts}
    roots = [mount for mount in mounts if mount.parent not in ids or mount.parent == mount.id]
    if not roots:
        return None
    current = max(roots, key=lambda mount: len(mount.point))
    while children := [mount for mount in mounts if mount.parent == current.id != mount.id]:
        current = min(children, key=lambda mount: len(mount.point))
    return current

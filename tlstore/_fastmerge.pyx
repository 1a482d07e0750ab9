"""The transcript diff and the metadata merge, with the value handling that they stand on."""

cimport cython
from cpython.dict cimport PyDict_Copy, PyDict_GetItemWithError, PyDict_Next, PyDict_SetItem
from cpython.list cimport PyList_GET_SIZE
from cpython.object cimport Py_EQ, Py_TYPE, PyObject, PyObject_RichCompareBool, PyTypeObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from cpython.type cimport PyType_IsSubtype
from libc.math cimport isfinite, signbit
from libc.stdint cimport uint32_t
from libc.string cimport memcmp

from itertools import chain

from tlstore.errors import InvalidInput

cdef extern from "Python.h":
    ctypedef unsigned short Py_UCS2
    enum:
        PyUnicode_2BYTE_KIND
        PyUnicode_4BYTE_KIND
    Py_ssize_t PyUnicode_GET_LENGTH(object text)
    int PyUnicode_KIND(object text)
    void* PyUnicode_DATA(object text)
    int PyGC_Disable()
    int PyGC_Enable()
    void PyObject_GC_UnTrack(void* container)
    bint PyObject_GC_IsTracked(object value)

include "_values.pxi"
include "_envelope.pxi"
include "_log.pxi"

# Stands for a key that one side does not have.
ABSENT = ...
cdef object _ABSENT = ...


def diff(list log not None, Py_ssize_t count, list current not None):
    """Compare the stored messages log[:count] with a list of messages.

    Returns (edited, removed, inserted, appended): pairs of old and new, old messages, pairs of a surviving
    message and the run of new ones before it, and the new ones at the end.
    """
    cdef list edited = [], removed = [], inserted = [], run = []
    cdef dict index = None
    cdef set new_ids = set()
    cdef Py_ssize_t i = 0, j = 0, searches = 0, k
    cdef Envelope message, old
    if not 0 <= count <= len(log):
        raise IndexError("count is outside the log")
    while j < len(current):
        if not run:
            # The common case: one pointer comparison a message.
            k = min(count - i, len(current) - j) + j
            while j < k and _item(log, i) == _item(current, j):
                i += 1
                j += 1
            if j == len(current):
                break
        message = <Envelope?>current[j]
        j += 1
        k = _locate(log, count, message.position) if message.position else count
        if k == count or (<Envelope?>log[k]).id != message.id:
            # Building an index costs as much as some twenty searches, and most saves add only a few messages.
            searches += 1
            if searches == 20:
                index = {(<Envelope?>log[n]).id: n for n in range(count)}
            k = _index_of(log, count, message) if index is None else index.get(message.id, -1)
        if 0 <= k < i or message.id in new_ids:
            raise InvalidInput(
                f"messages[{j - 1}]: message {message.id!r} is repeated or out of its stored order; "
                "to move a message, remove it and insert its to_dict()"
            )
        if k < 0:
            new_ids.add(message.id)
            run.append(message)
            continue
        old = <Envelope?>log[k]
        removed.extend(log[i:k])
        if run:
            inserted.append((old, run))
            run = []
        if old is not message:
            edited.append((old, message))
        i = k + 1
    removed.extend(log[i:count])
    return edited, removed, inserted, run


cdef inline object _get(dict mapping, key):
    cdef PyObject* found = PyDict_GetItemWithError(mapping, key)
    return _ABSENT if found == NULL else <object>found


cdef dict _merge(dict base, dict ours, dict theirs, tuple path, list conflicts):
    cdef dict merged = theirs
    cdef Py_ssize_t kept = 0
    if len(path) > MAX_DEPTH:
        raise InvalidInput(f"metadata is nested more than {<int>MAX_DEPTH} levels deep")
    for key, mine in ours.items():
        old = _get(base, key)
        kept += old is not _ABSENT
        if old is mine or _same(old, mine, 0):
            continue
        other = _get(theirs, key)
        if other is old:
            pass
        elif type(mine) is dict and type(other) is dict:
            mine = _merge(old if type(old) is dict else {}, mine, other, path + (key,), conflicts)
        elif _same(mine, other, 0):
            continue
        elif not _same(old, other, 0):
            conflicts.append((path + (key,), mine, other))
        if mine is not other:
            if merged is theirs:
                merged = PyDict_Copy(theirs)
            merged[key] = mine
    if kept == len(base):
        return merged
    for key, old in base.items():
        if key not in ours and key in theirs:
            if not _same(old, theirs[key], 0):
                conflicts.append((path + (key,), _ABSENT, theirs[key]))
            if merged is theirs:
                merged = PyDict_Copy(theirs)
            del merged[key]
    return merged


def merge(dict base not None, dict ours not None, dict theirs not None):
    """Merge two descendants of one dict, key by key and into nested dicts. Ours wins a conflict.

    Returns the merged dict, which is `theirs` itself if ours adds nothing, and a (path, winner, loser) for
    each conflict. No argument is changed; the result shares their subtrees.
    """
    cdef list conflicts = []
    return _merge(base, ours, theirs, (), conflicts), conflicts


def patch(dict live not None, dict old not None, dict new not None):
    """Carry the change from old to new into a live dict, except where it has changed since old.

    Its dicts and lists are changed in place, since the caller may hold them.
    """
    if not _same(old, new, 0):
        _unshare(live, set(), 0)
        _patch(live, old, new)


cdef int _unshare(container, set seen, int depth) except -1:
    """Give a copy to each later place that holds the same dict or list, so that a change to one reaches no other."""
    if depth > MAX_DEPTH:
        return 0
    for key, item in list(container.items() if type(container) is dict else enumerate(container)):
        if type(item) is dict or type(item) is list:
            if id(item) in seen:
                container[key] = _copy(item, 0)
            else:
                seen.add(id(item))
                _unshare(item, seen, depth + 1)
    return 0


cdef int _patch(dict live, dict old, dict new) except -1:
    for key, value in new.items():
        before = _get(old, key)
        if _same(before, value, 0):
            continue
        mine = _get(live, key)
        if type(mine) is dict and type(value) is dict:
            _patch(mine, before if type(before) is dict else {}, value)
        elif _same(before, mine, 0):
            if type(mine) is list and type(value) is list:
                _patch_list(mine, value)
            else:
                live[key] = _copy(value, 0)
    for key, before in old.items():
        if key not in new and _same(before, _get(live, key), 0):
            del live[key]
    return 0


cdef int _patch_list(list live, list new) except -1:
    """Make a live list equal to another. The items at either end that stay the same remain the same objects."""
    cdef Py_ssize_t start = 0, old_end = len(live), new_end = len(new)
    while start < old_end and start < new_end and _same(live[start], new[start], 0):
        start += 1
    while start < old_end and start < new_end and _same(live[old_end - 1], new[new_end - 1], 0):
        old_end -= 1
        new_end -= 1
    live[start:old_end] = _copy(new[start:new_end], 0)
    return 0

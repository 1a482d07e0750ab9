"""A quick `deepcopy` for what Pydantic AI loads from JSON."""

from cpython.dict cimport PyDict_Copy, PyDict_Next, PyDict_SetItem
from cpython.object cimport PyObject, PyObject_GenericSetAttr, PyTypeObject

from copy import deepcopy
from dataclasses import is_dataclass
from datetime import datetime, timedelta
from decimal import Decimal

cdef extern from "Python.h":
    object PyObject_GenericGetDict(object instance, void* context)
    int PyGC_Disable()
    int PyGC_Enable()

cdef enum:
    IMMUTABLE, PLAIN, OTHER
    # Deeper than this may be a cycle, which `deepcopy` can follow.
    MAX_DEPTH = 64

cdef dict _kinds = dict.fromkeys((bool, bytes, datetime, timedelta, Decimal), IMMUTABLE)
cdef object _new = object.__new__


cdef int _kind_of(cls) except -1:
    """PLAIN is a dataclass whose whole state is its `__dict__`."""
    kind = _kinds.get(cls)
    if kind is None:
        is_plain = (
            is_dataclass(cls)
            and cls.__new__ is _new
            and not hasattr(cls, "__deepcopy__")
            and "__dict__" in dir(cls)
            and not any(vars(base).get("__slots__") for base in cls.__mro__)
        )
        kind = _kinds[cls] = PLAIN if is_plain else OTHER
    return kind


cdef inline bint _is_scalar(PyObject* value) noexcept:
    cdef PyTypeObject* cls = value.ob_type
    return (
        value == <PyObject*>None
        or cls == <PyTypeObject*>str
        or cls == <PyTypeObject*>int
        or cls == <PyTypeObject*>float
    )


cdef dict _copy_dict(dict source, int depth):
    cdef dict copied = PyDict_Copy(source)
    cdef Py_ssize_t at = 0
    cdef PyObject* key
    cdef PyObject* item
    while PyDict_Next(source, &at, &key, &item):
        if not _is_scalar(item):
            made = _copy(<object>item, depth + 1)
            if <PyObject*>made != item:
                PyDict_SetItem(copied, <object>key, made)
    return copied


cdef object _copy(value, int depth):
    if _is_scalar(<PyObject*>value):
        return value
    if depth > MAX_DEPTH:
        return deepcopy(value)
    cls = type(value)
    if cls is list:
        return [_copy(item, depth + 1) for item in <list>value]
    if cls is dict:
        return _copy_dict(<dict>value, depth)
    cdef int kind = _kind_of(cls)
    if kind != PLAIN:
        return value if kind == IMMUTABLE else deepcopy(value)
    made = _new(cls)
    # Not PyObject_GenericSetDict: after it, Python 3.13 still looks attributes up in the object itself.
    PyObject_GenericSetAttr(made, "__dict__", _copy_dict(PyObject_GenericGetDict(value, NULL), depth))
    return made


def copy_objects(value):
    """A copy that shares nothing mutable with a tree of lists, dicts and dataclasses."""
    # Nothing that is made here is garbage, so a collection meanwhile would only age it.
    cdef bint was_enabled = PyGC_Disable()
    try:
        return _copy(value, 0)
    finally:
        if was_enabled:
            PyGC_Enable()

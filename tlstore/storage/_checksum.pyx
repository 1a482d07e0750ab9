"""The checksums of messages and records. docs/format.md defines them, and they never change."""

from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memcpy

cdef extern from "Python.h":
    bint PyUnicode_IS_ASCII(object text)
    void* PyUnicode_DATA(object text)
    Py_ssize_t PyUnicode_GET_LENGTH(object text)

cdef uint64_t P1 = 0x9E3779B185EBCA87, P2 = 0xC2B2AE3D27D4EB4F, P3 = 0x165667B19E3779F9
cdef uint64_t P4 = 0x85EBCA77C2B2AE63, P5 = 0x27D4EB2F165667C5

cdef enum:
    PRIME = 0x7FFFFFFF  # so that a checksum takes four bytes, and any one changed number changes it
    SID_WEIGHT = 0x4F1BBCDD
    ARCHIVED_WEIGHT = 0x2545F491

MODULUS = PRIME


cdef inline uint64_t _rotate(uint64_t value, int bits) noexcept:
    return (value << bits) | (value >> (64 - bits))


cdef inline uint64_t _read32(const uint8_t* at) noexcept:
    return <uint64_t>at[0] | <uint64_t>at[1] << 8 | <uint64_t>at[2] << 16 | <uint64_t>at[3] << 24


cdef inline uint64_t _read64(const uint8_t* at) noexcept:
    return _read32(at) | _read32(at + 4) << 32


cdef inline uint64_t _round(uint64_t lane, uint64_t word) noexcept:
    return _rotate(lane + word * P2, 31) * P1


cdef inline uint64_t _merge(uint64_t state, uint64_t lane) noexcept:
    return (state ^ _round(0, lane)) * P1 + P4


cdef uint64_t _xxh64(const uint8_t* at, Py_ssize_t size, uint64_t seed) noexcept:
    cdef const uint8_t* end = at + size
    cdef uint64_t a = seed + P1 + P2, b = seed + P2, c = seed, d = seed - P1, state = seed + P5
    if size >= 32:
        while end - at >= 32:
            a, b = _round(a, _read64(at)), _round(b, _read64(at + 8))
            c, d = _round(c, _read64(at + 16)), _round(d, _read64(at + 24))
            at += 32
        state = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
        state = _merge(_merge(_merge(_merge(state, a), b), c), d)
    state += <uint64_t>size
    while end - at >= 8:
        state = _rotate(state ^ _round(0, _read64(at)), 27) * P1 + P4
        at += 8
    if end - at >= 4:
        state = _rotate(state ^ (_read32(at) * P1), 23) * P2 + P3
        at += 4
    while at < end:
        state = _rotate(state ^ (at[0] * P5), 11) * P1
        at += 1
    state = (state ^ (state >> 33)) * P2
    state = (state ^ (state >> 29)) * P3
    return state ^ (state >> 32)


cdef inline uint64_t _of_bytes(bytes raw, uint64_t seed) noexcept:
    return _xxh64(<const uint8_t*><const char*>raw, len(raw), seed)


cdef uint64_t _of_text(text, uint64_t seed) except? 0:
    if PyUnicode_IS_ASCII(text):
        return _xxh64(<const uint8_t*>PyUnicode_DATA(text), PyUnicode_GET_LENGTH(text), seed)
    return _of_bytes(str.encode(text, "utf-8", "surrogatepass"), seed)


cpdef long long shift(long long sid=0, long long position=0, long long archived=0) noexcept:
    """What a message's checksum gains, modulo `MODULUS`, when these are added to its place."""
    return (sid % PRIME * SID_WEIGHT + position % PRIME + archived % PRIME * ARCHIVED_WEIGHT) % PRIME


def of_message(long long at, id, created_at, turn_id, archived, summary, body):
    """The checksum of a row, or -1 if a damaged column has the wrong type."""
    cdef double moment
    cdef uint64_t state
    if not (
        isinstance(id, str) and isinstance(created_at, (float, int)) and (turn_id is None or isinstance(turn_id, str))
        and isinstance(archived, int) and isinstance(summary, int) and isinstance(body, bytes)
    ):
        return -1
    moment = created_at
    if moment == 0:
        moment = 0  # SQLite does not keep the sign of zero.
    memcpy(&state, &moment, 8)
    state = _of_text(id, _of_bytes(<bytes>body, state + <uint64_t><long long>summary))
    if turn_id is not None:
        state = _of_text(turn_id, state)
    return (<long long>(state % PRIME) + shift(at >> 32, at & 0xFFFFFFFFLL, archived)) % PRIME


def of_record(long long sid, space, key, value):
    """The checksum of a row, or -1 if a damaged column has the wrong type."""
    if not (isinstance(space, str) and isinstance(key, str) and isinstance(value, bytes)):
        return -1
    return _of_text(key, _of_text(space, _of_bytes(<bytes>value, <uint64_t>sid))) % PRIME

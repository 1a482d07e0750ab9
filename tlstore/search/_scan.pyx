# cython: boundscheck=False, wraparound=False, cdivision=True
"""Search's loops over bytes and bits."""

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcmp, memset

cdef enum:
    SLOTS = 8192


def union_of(bytes text not None, bytes numbers not None):
    """The bits of all the bytes of a text together. `numbers` says which of 64 bits each of the 256 has."""
    cdef const unsigned char* data = text
    cdef const unsigned char* number = numbers
    cdef uint64_t found = 0
    cdef Py_ssize_t i
    if len(numbers) != 256:
        raise ValueError("there must be a number for each byte")
    for i in range(len(text)):
        found |= <uint64_t>1 << (number[data[i]] & 63)
    return found


cdef inline bint _is_in_piece(unsigned char byte) noexcept:
    return 97 <= (byte | 32) <= 122 or 48 <= byte <= 57 or byte > 127


def distinct_pieces(bytes text not None):
    """What lies between the ASCII spaces and marks of UTF-8, as two sets: the pieces that are ASCII, and the others."""
    cdef const unsigned char* data = text
    cdef Py_ssize_t i = 0, start, size = len(text)
    cdef uint32_t slot
    cdef unsigned char high
    cdef set plain = set(), others = set()
    # The end of the last piece with each hash. Most pieces are repeats, and need no string made for them.
    cdef Py_ssize_t ends[SLOTS]
    cdef Py_ssize_t before
    cdef bint is_whole
    memset(ends, 0, sizeof(ends))
    while i < size:
        start, slot, high = i, 0, 0
        while i < size and _is_in_piece(data[i]):
            slot, high = slot * 31 + data[i], high | data[i]
            i += 1
        if i > start:
            slot = (slot * 0x9E3779B1u) >> 19
            before, ends[slot] = ends[slot] - (i - start), i
            is_whole = before == 0 or (before > 0 and not _is_in_piece(data[before - 1]))
            if not is_whole or memcmp(data + before, data + start, i - start):
                (others if high > 127 else plain).add((<const char*>data)[start:i].decode("utf-8"))
        i += 1
    return plain, others


cdef inline uint64_t _bit(uint32_t hashed, bint second, Py_ssize_t size) noexcept:
    return ((<uint64_t>hashed * 0x9E3779B1u) >> 24 if second else hashed) % <uint64_t>(size * 8)


def filter_of(list hashes not None, Py_ssize_t size):
    """A Bloom filter of `size` bytes, with two bits for each 32-bit hash."""
    cdef uint64_t bit
    cdef bytearray bits = bytearray(max(size, 1))
    for hashed in hashes:
        for second in range(2):
            bit = _bit(hashed, second, len(bits))
            bits[bit >> 3] |= 1 << (bit & 7)
    return bytes(bits)


def may_hold(bytes bits not None, list hashes not None):
    """Whether a filter has the bits of every hash. An empty one, which only damage makes, rules nothing out."""
    cdef const unsigned char* data = bits
    cdef uint64_t bit
    for hashed in hashes:
        for second in range(2 if len(bits) else 0):
            bit = _bit(hashed, second, len(bits))
            if not data[bit >> 3] >> (bit & 7) & 1:
                return False
    return True

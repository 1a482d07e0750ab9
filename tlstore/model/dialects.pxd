cimport cython

cdef enum Dialect:
    CHAT
    LEGACY  # OpenAI chat's function_call, paired by name
    RESPONSES
    ANTHROPIC
    GEMINI

cdef enum Kind:
    OTHER  # a user or system message, or a body in no dialect
    SPEECH  # assistant output that waits for no result, hosted tools included
    REASONING
    EMPTY
    CALLS
    RESULTS


@cython.final
@cython.no_gc
cdef class Link:
    cdef dict node
    cdef str key
    cdef Dialect dialect
    cdef Py_ssize_t position
    cdef Py_ssize_t group
    cdef Link result


cdef Kind scan(object body, list links, bint lenient=*) except *
cdef tuple call_keys(Link call)
cdef tuple result_keys(Link result)
cdef bint spans_messages(Dialect dialect) noexcept
cdef bint accepts_split(Dialect dialect, Py_ssize_t call_bodies, Py_ssize_t result_bodies) noexcept
cdef bint results_lead(dict body, list results) except -1
cdef bint has_remainder(dict body, list results) except -1
cdef object remainder(dict body)
cdef bint completes_reasoning(object previous, dict body) except -1
cdef dict unknown_result(Link call)
cdef list result_messages(Dialect dialect, list nodes, object carrier)
cdef object as_call(Link call)

"""Shape a stored history into one that a provider accepts, in linear time.

A *group* is the calls of one model response, followed by their results.
"""

cimport cython

from tlstore.model.dialects cimport (
    CALLS,
    EMPTY,
    GEMINI,
    OTHER,
    REASONING,
    RESULTS,
    SPEECH,
    Dialect,
    Kind,
    Link,
    accepts_split,
    as_call,
    call_keys,
    completes_reasoning,
    has_remainder,
    remainder,
    result_keys,
    result_messages,
    results_lead,
    scan,
    spans_messages,
    unknown_result,
)
from cpython.mem cimport PyMem_Calloc, PyMem_Free


# No one response goes on for this many messages after a call, so the conversation has left such a call behind.
cdef Py_ssize_t LONGEST_TALK = 128


cdef struct Group:
    Dialect dialect
    Py_ssize_t first_call, end_call  # its slice of Pairing.calls
    Py_ssize_t start  # its first body, or the reasoning that led to it
    Py_ssize_t last_call_body
    Py_ssize_t carrier  # the first body of results that is where it belongs; 0 if none is
    Py_ssize_t end  # its last body, which may be a displaced result
    Py_ssize_t call_bodies, result_bodies
    bint broken


cdef struct Row:
    Kind kind
    Py_ssize_t home  # for results: the group that they directly follow and answer, or -1


cdef bint is_ambiguous(list calls) except -1:
    """Whether a result was paired by name among calls that share names, so that another order could pair otherwise."""
    cdef Link call
    cdef bint by_name = False
    for call in calls:
        by_name |= call.result is not None and call.result.key != call.key
    return by_name and len({call_keys(call)[0] for call in calls}) < len(calls)


def arrival(Link call):
    """Orders calls as their results came, the unanswered ones last."""
    return float("inf") if call.result is None else <object>call.result.position


@cython.final
cdef class Pairing:
    """One pass over a history that gives each call its result and finds the groups that need rebuilding."""

    cdef list bodies, calls
    cdef Row* rows
    cdef Group* groups
    cdef Py_ssize_t group_count
    cdef bint open  # nothing has come between the last group and the end
    cdef bint stray  # some body is to be left out, whatever the groups need
    cdef Py_ssize_t expected  # the last group's first call without a result
    cdef dict index  # key -> [next, call, ...] of the latest group with that key; filled only on demand
    cdef Py_ssize_t indexed
    cdef Py_ssize_t paired  # how many results have found a call; each keeps its turn as its position

    def __cinit__(self, list bodies):
        self.bodies = bodies.copy()
        self.calls = []
        self.index = {}
        self.rows = <Row*>PyMem_Calloc(len(self.bodies) + 1, sizeof(Row))
        self.groups = <Group*>PyMem_Calloc(len(self.bodies) + 1, sizeof(Group))
        if self.rows is NULL or self.groups is NULL:
            raise MemoryError
        self.read()

    def __dealloc__(self):
        PyMem_Free(self.rows)
        PyMem_Free(self.groups)

    cdef int read(self) except -1:
        cdef list links = []
        cdef Py_ssize_t position, thought = -1
        cdef Kind kind
        cdef Group* group
        for position in range(len(self.bodies)):
            body = self.bodies[position]
            kind = scan(body, links)
            if kind == EMPTY and position and completes_reasoning(self.bodies[position - 1], body):
                kind = SPEECH
            self.rows[position].kind = kind
            if kind == CALLS:
                self.add_calls(position, links, position if thought < 0 else thought)
            elif kind == RESULTS:
                self.add_results(position, links)
            elif kind == EMPTY:
                self.stray = True
                continue
            elif kind == OTHER:
                self.open = False
            else:
                if self.open:
                    group = &self.groups[self.group_count - 1]
                    self.open = spans_messages(group.dialect) and not group.result_bodies
                if kind == REASONING and thought < 0:
                    thought = position
                continue
            thought = -1
            while links:
                links.pop()  # unlike clear(), keeps the list's storage
        return 0

    cdef int add_calls(self, Py_ssize_t position, list links, Py_ssize_t start) except -1:
        cdef Dialect dialect = (<Link>links[0]).dialect
        cdef Group* group = &self.groups[max(self.group_count - 1, 0)]
        cdef Link call
        cdef bint same_response = self.open and not group.result_bodies and spans_messages(dialect)
        if not same_response or group.dialect != dialect:
            group = &self.groups[self.group_count]
            self.group_count += 1
            group.dialect = dialect
            group.start = start
            group.first_call = self.expected = len(self.calls)
            self.open = True
        for call in links:
            call.position = position
            call.group = self.group_count - 1
            self.calls.append(call)
        group.end_call = len(self.calls)
        group.last_call_body = group.end = position
        group.call_bodies += 1
        return 0

    cdef int add_results(self, Py_ssize_t position, list links) except -1:
        cdef Py_ssize_t last = self.group_count - 1, placed = 0
        cdef Link result, call
        cdef Group* group
        cdef dict body = <dict>self.bodies[position]
        for result in links:
            call = self.find_call(result)
            if call is None:
                continue
            call.result = result
            result.position = self.paired = self.paired + 1
            self.groups[call.group].end = position
            if self.open and call.group == last:
                placed += 1
            else:
                self.groups[call.group].broken = True
        if placed:
            self.rows[position].home = last
            group = &self.groups[last]
            if not group.result_bodies:
                group.carrier = position
            group.result_bodies += 1
            if placed < len(links) or not results_lead(body, links):
                group.broken = True
        else:
            self.rows[position].home = -1
            self.stray = True
        if has_remainder(body, links):
            self.open = False
        return 0

    cdef Link find_call(self, Link result):
        """The first unanswered call with this id in the nearest group that has the id at all.

        A second result for an answered call is not handed to an older call: it would report a false outcome.
        """
        cdef Link call, nearest
        while self.expected < len(self.calls):
            call = <Link>self.calls[self.expected]
            if call.result is None:
                if call.dialect == result.dialect and call.key == result.key:
                    return call
                break
            self.expected += 1
        self.index_calls()
        for keys in result_keys(result):
            nearest = None
            for key in keys:
                call = self.first_unanswered(key)
                if call is not None and (nearest is None or call.group > nearest.group):
                    nearest = call
            if nearest is not None:
                return nearest
        return None

    cdef Link first_unanswered(self, tuple key):
        cdef list queue = self.index.get(key)
        if queue is None:
            return None
        cdef Py_ssize_t turn = queue[0]
        while turn < len(queue) and (<Link>queue[turn]).result is not None:
            turn += 1
        queue[0] = turn
        return <Link>queue[turn] if turn < len(queue) else None

    cdef int index_calls(self) except -1:
        cdef Link call
        cdef list queue
        while self.indexed < len(self.calls):
            call = <Link>self.calls[self.indexed]
            self.indexed += 1
            for key in call_keys(call):
                queue = self.index.get(key)
                if queue is not None and (<Link>queue[1]).group == call.group:
                    queue.append(call)
                else:
                    self.index[key] = [1, call]
        return 0

    cdef set held_calls(self, object held):
        """The latest call with each of these ids, if it has no result."""
        cdef set wanted = set(held), found = set()
        cdef Link call
        for call in reversed(self.calls):
            if not wanted:
                break
            if call.key in wanted:
                wanted.remove(call.key)
                if call.result is None:
                    found.add(call)
        return found

    cdef list open_calls(self):
        if not self.open:
            return []
        return [call for call in self.calls[self.expected :] if (<Link>call).result is None]

    cdef list rebuilt_results(self, Group* group, set held):
        cdef Link call
        cdef list nodes = [], calls = self.calls[group.first_call : group.end_call]
        if group.dialect == GEMINI and is_ambiguous(calls):
            calls.sort(key=arrival)
        for call in calls:
            if call.result is not None:
                nodes.append(call.result.node)
            elif call not in held:
                nodes.append(unknown_result(call))
        return result_messages(group.dialect, nodes, self.bodies[group.carrier] if group.carrier else None)

    cdef list repaired(self, set held):
        cdef Link call
        cdef Group* group
        cdef Py_ssize_t number, position
        cdef bint changed = self.stray
        cdef dict insertions = {}
        for call in self.calls:
            if call.result is None and call not in held:
                self.groups[call.group].broken = True
        cdef bytearray anchors = bytearray(len(self.bodies))
        for number in range(self.group_count):
            group = &self.groups[number]
            if group.broken or not accepts_split(group.dialect, group.call_bodies, group.result_bodies):
                changed = group.broken = True
                position = group.carrier or group.last_call_body
                anchors[position] = True
                insertions[position] = self.rebuilt_results(group, held)
        if not changed:
            return self.bodies

        cdef list history = []
        cdef Row row
        for position in range(len(self.bodies)):
            body = self.bodies[position]
            row = self.rows[position]
            if row.kind == RESULTS and (row.home < 0 or self.groups[row.home].broken):
                # A carrier's other content is already in its group's rebuilt results.
                body = None if anchors[position] else remainder(body)
                if body is not None:
                    history.append(body)
            elif row.kind != EMPTY:
                history.append(body)
            if anchors[position]:
                history += insertions[position]
        return history


def repair(list bodies, held=()):
    """A new list in which every call is followed by its result, and every result follows its call.

    A displaced result moves, a missing one is reported as unknown unless its id is in `held`, and results
    without a call and empty assistant messages are left out. Unchanged bodies are the same objects.
    """
    cdef Pairing pairing = Pairing(bodies)
    return pairing.repaired(pairing.held_calls(held))


def last_group(newest_first):
    """The end of a history that decides which calls are open, oldest first. Takes no more bodies than that."""
    cdef list tail = []
    cdef bint called = False
    cdef Py_ssize_t talk = 0
    cdef Kind kind
    for body in newest_first:
        kind = scan(body, [])
        talk = 0 if kind == CALLS or kind == RESULTS else talk + 1
        if kind == OTHER or (called and kind == RESULTS) or talk > LONGEST_TALK:
            break
        called |= kind == CALLS
        tail.append(body)
    tail.reverse()
    return tail


def open_calls(list bodies):
    """The last group's calls without a result, unless the conversation has moved on. Reads only the tail."""
    cdef list calls = Pairing(last_group(reversed(bodies))).open_calls()
    return [as_call(call) for call in calls]


def safe_cut(list bodies, cut, held=()):
    """The largest n <= cut such that `bodies[:n]` splits no group and has no open or held call.

    A call that the conversation left behind without a result does not block the cut.
    """
    cdef Pairing pairing = Pairing(bodies)
    cdef Py_ssize_t size = len(pairing.bodies), n = max(0, min(cut, size))
    cdef Py_ssize_t number = pairing.group_count
    cdef Link call
    for call in (*pairing.held_calls(held), *pairing.open_calls()):
        n = min(n, pairing.groups[call.group].start)
    while True:
        while n and pairing.rows[n - 1].kind == REASONING and (n == size or pairing.rows[n].kind != OTHER):
            n -= 1
        if not number:
            return n
        number -= 1
        if pairing.groups[number].start < n <= pairing.groups[number].end:
            n = pairing.groups[number].start

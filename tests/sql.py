"""What a call asks of SQLite, seen from the driver, so that a cost test names nothing inside tlstore."""

import contextlib

import apsw


class Trace:
    def __init__(self):
        self.statements, self.rows = [], []

    def fetched(self, text):
        """How often a text occurs in the rows that SQLite returned."""
        cells = (cell if isinstance(cell, bytes) else str(cell).encode() for row in self.rows for cell in row)
        return sum(cell.count(text.encode()) for cell in cells)


@contextlib.contextmanager
def traced(before_statement=lambda sql: None):
    """Records the statements and rows of every connection in this process."""
    trace = Trace()

    def on_statement(cursor, sql, bindings):
        trace.statements.append(sql)
        before_statement(sql)
        return True

    def attach(connection):
        connection.exec_trace = on_statement
        connection.row_trace = lambda cursor, row: trace.rows.append(row) or row

    for connection in apsw.connections():
        attach(connection)
    apsw.connection_hooks.append(attach)
    try:
        yield trace
    finally:
        apsw.connection_hooks.remove(attach)
        for connection in apsw.connections():
            connection.exec_trace = connection.row_trace = None

"""The tables printed at the end of a run."""

from typing import NamedTuple


class Row(NamedTuple):
    """One comparison. The ratio is peer / ours, or ours / peer where the target is a ceiling."""

    table: str
    name: str
    ours: float
    peer: float
    unit: str = "s"
    must: float | None = None
    goal: float | None = None
    ceiling: bool = False
    syncs: tuple[float, float] | None = None

    @property
    def ratio(self):
        return self.ours / self.peer if self.ceiling else self.peer / self.ours

    def verdict(self):
        if self.must is None:
            return ""
        met = [self.ratio <= bar if self.ceiling else self.ratio >= bar for bar in (self.must, self.goal)]
        sign = "<=" if self.ceiling else ">="
        return f"must {sign} {self.must:g}, goal {self.goal:g}: {'goal' if met[1] else 'must' if met[0] else 'MISSED'}"


def amount(value, unit):
    if unit == "":
        return f"{value:.2f}"
    if unit == "B":
        return f"{value / 1e6:.2f} MB"
    return f"{value * 1e6:.1f} us" if value < 1e-3 else f"{value * 1e3:.2f} ms"


def lines(rows):
    width = max(len(row.name) for row in rows)
    for table in dict.fromkeys(row.table for row in rows):
        yield f"\n{table}"
        for row in rows:
            if row.table == table:
                figures = f"{amount(row.ours, row.unit):>11} {amount(row.peer, row.unit):>11} {row.ratio:8.2f}x"
                syncs = "" if row.syncs is None else "syncs {:.2f} and {:.2f}; ".format(*row.syncs)
                yield f"  {row.name:<{width}} {figures}  {syncs}{row.verdict()}"

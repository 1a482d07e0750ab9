"""The usage screen: one field's chart by day, and every field's totals by model."""

from datetime import UTC, date, datetime, time, timedelta
from fractions import Fraction
from typing import Any, NamedTuple

from starlette.responses import Response

import tlstore
from tlstore.ui.pages import Query, latest_revision, render

_PERIODS = {"7": "7 days", "30": "30 days", "90": "90 days", "all": "All time"}
_FEWEST_BARS, _MOST_BARS = 7, 731
_FIRST_FIELDS = "total_tokens", "input_tokens", "prompt_tokens", "output_tokens", "completion_tokens", "cost"


class _Bar(NamedTuple):
    day: date
    value: float
    percent: float


def _bars(days: dict[str, float], first: date | None, last: date) -> list[_Bar]:
    span = (last - (first or date.fromisoformat(min(days)))).days + 1
    dates = [last - timedelta(back) for back in reversed(range(max(_FEWEST_BARS, min(span, _MOST_BARS))))]
    values = [days.get(day.isoformat(), 0) for day in dates]
    top = Fraction(max(*values, 0) or 1)  # A sum may be too large for a float.
    percents = (round(float(100 * Fraction(max(value, 0)) / top), 2) for value in values)
    return list(map(_Bar, dates, values, percents))


def screen(query: Query) -> Response:
    repo, period, today = query.repo, query.get("days") or "30", datetime.now(UTC).date()
    if period not in _PERIODS:
        raise tlstore.InvalidInput(f"days must be one of {', '.join(_PERIODS)}")
    revision, first = latest_revision(repo), None if period == "all" else today - timedelta(int(period) - 1)
    scope: dict[str, Any] = {"prefix": query.get("prefix"), "since": first and datetime.combine(first, time(), UTC)}
    models = repo.usage.totals(query.get("id"), by="model", **scope)
    if not models and query.get("days") is None:
        return screen(query._replace(parameters=query.parameters | {"days": "all"}))
    names = {name for sums in models.values() for name in sums}
    fields = [name for name in _FIRST_FIELDS if name in names]
    # A field that every model has comes before one that only some have.
    fields = sorted(fields, key=lambda name: any(name not in sums for sums in models.values()))
    fields += sorted(names - set(fields))
    field = query.get("field") if query.get("field") in names else next(iter(fields), None)
    by_day = repo.usage.totals(query.get("id"), by="day", **scope)
    days = {day: sums[field] for day, sums in by_day.items() if day and field in sums}
    return render(
        query,
        "usage",
        periods=_PERIODS,
        period=period,
        fields=fields,
        field=field,
        bars=_bars(days, first, today if first else date.fromisoformat(max(days))) if days else [],
        models=sorted(models.items(), key=lambda item: item[1].get(field, 0), reverse=True),
        revision=revision,
    )

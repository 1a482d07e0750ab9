"""The async interface behind a blocking front, so that one suite can drive both interfaces."""

import inspect
from collections.abc import AsyncIterator

from tlstore.aio.wrapper import AsyncWrapper


class Blocking:
    """Runs each call of an async object to its end on an event loop."""

    def __init__(self, target, runner):
        self._target, self._runner = target, runner

    def _settle(self, value):
        if inspect.isawaitable(value):
            value = self._runner.get_loop().run_until_complete(value)
        if isinstance(value, AsyncIterator):
            return iter(lambda: self._settle(anext(value, None)), None)
        return Blocking(value, self._runner) if isinstance(value, AsyncWrapper) else value

    def __getattr__(self, name):
        member = getattr(self._target, name)
        if callable(member):
            return lambda *args, **kwargs: self._settle(member(*args, **kwargs))
        return self._settle(member)

    def __enter__(self):
        return self._settle(self._target.__aenter__())

    def __exit__(self, *outcome):
        return self._settle(self._target.__aexit__(*outcome))

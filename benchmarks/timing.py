"""Timing calls. A contender is a function that runs a block of calls and returns the seconds of each."""

import inspect
import itertools
from time import perf_counter


def block(loop, call, calls=1, prepare=None):
    """A contender that times `call`, awaiting it if need be. `prepare` gives its argument and is not timed."""

    async def run():
        seconds = []
        for _ in range(calls):
            arguments = ()
            if prepare is not None:
                argument = prepare()
                arguments = (await argument if inspect.isawaitable(argument) else argument,)
            start = perf_counter()
            result = call(*arguments)
            if inspect.isawaitable(result):
                result = await result
            seconds.append(perf_counter() - start)
            del result
        return seconds

    return lambda: loop.run_until_complete(run())


def names(prefix):
    """A function that gives a new name each time."""
    return map(f"{prefix}{{}}".format, itertools.count()).__next__

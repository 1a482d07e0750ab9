"""Turning a method of the sync interface into an awaited one."""

from collections.abc import Callable, Coroutine
from copy import copy
from functools import cached_property, partial, wraps
from operator import attrgetter
from typing import Any, Concatenate, Generic, Literal, ParamSpec, TypeVar

from tlstore.aio.dispatch import Dispatcher, dispatcher_for
from tlstore.transaction.access import DeferredAccess, Handle

P = ParamSpec("P")
T = TypeVar("T")


S = TypeVar("S", bound=Handle, covariant=True)


class AsyncWrapper(Generic[S]):
    """The async twin of an object of the sync interface, which it holds as `sync`."""

    def __init__(self, sync: S) -> None:
        self._sync = sync

    @property
    def sync(self) -> S:
        """The blocking object underneath, for use from threads."""
        return self._sync

    @property
    def _dispatcher(self) -> Dispatcher:
        return dispatcher_for(self._sync._access.database)

    @cached_property
    def _deferred(self) -> S:
        """A twin of `sync` whose calls return their write, not its result."""
        twin, access = copy(self._sync), self._sync._access
        twin._access = DeferredAccess(access.database, access.policy, access.lease)
        return twin

    def __repr__(self) -> str:
        return f"<async {self._sync!r}>"


def awaited(
    method: Callable[Concatenate[Any, P], T],
    lane: Literal["read", "write", "write_once", "encode_then_write", "long"] = "write",
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """Run a method in one of the dispatcher's lanes. See `DeferredAccess` for the methods that can encode first."""
    submit, target = getattr(Dispatcher, lane), attrgetter("_deferred" if lane == "encode_then_write" else "_sync")

    @wraps(method)
    async def call(self: AsyncWrapper[Any], /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = await submit(self._dispatcher, partial(method, target(self), *args, **kwargs))
        return result

    return call

"""Turning a method of the sync interface into an awaited one."""

from collections.abc import Callable, Coroutine
from functools import partial, wraps
from typing import Any, Concatenate, Generic, Literal, ParamSpec, Protocol, TypeVar

from tlstore.aio.dispatch import Dispatcher, dispatcher_for
from tlstore.transaction.access import Access

P = ParamSpec("P")
T = TypeVar("T")


class _Sync(Protocol):
    _access: Access


S = TypeVar("S", bound=_Sync, covariant=True)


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

    def __repr__(self) -> str:
        return f"<async {self._sync!r}>"


def awaited(
    method: Callable[Concatenate[Any, P], T], lane: Literal["read", "write", "long"] = "write"
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """Run a method in one of the dispatcher's lanes."""
    submit = getattr(Dispatcher, lane)

    @wraps(method)
    async def call(self: AsyncWrapper[Any], /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = await submit(self._dispatcher, partial(method, self._sync, *args, **kwargs))
        return result

    return call

"""Shared state."""

from typing import Any

from tlstore.model.limits import check_id, check_key
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import state
from tlstore.transaction.access import Handle


class SharedState(Handle):
    """Namespaced JSON values that outlive sessions, such as a user's or an app's state."""

    def _keys(self, namespace: str, key: str) -> list[str]:
        """The key as the policy stores it, and then as a writer with no policy did, if that differs."""
        check_id(namespace, "namespace")
        key = check_key(key)
        return list(dict.fromkeys([self._access.filtered_key(key), key]))

    def get(self, namespace: str, key: str, default: Any = None) -> Any:
        """A fresh copy of the value, or `default`."""
        keys = self._keys(namespace, key)

        def body(tx: Tx) -> Any:
            found = (state.get(tx, namespace, each, ...) for each in keys)
            return next((value for value in found if value is not ...), default)

        return self._access.read(body)

    def set(self, namespace: str, key: str, value: Any) -> None:
        """Store a value, which may be None. Wrap `get` and `set` in a transaction to change one atomically."""
        filtered, *unfiltered = self._keys(namespace, key)
        raw = self._access.encode_under(key, value, "value")

        def body(tx: Tx) -> None:
            for each in unfiltered:
                state.remove(tx, namespace, each)
            state.put(tx, namespace, filtered, raw)

        return self._access.write(body)

    def delete(self, namespace: str, key: str) -> bool:
        """Remove a value, and return whether there was one."""
        keys = self._keys(namespace, key)
        return self._access.write(lambda tx: sum(state.remove(tx, namespace, each) for each in keys) > 0)

    def items(self, namespace: str) -> dict[str, Any]:
        """Every value of a namespace, oldest key first."""
        return self._access.read(lambda tx: state.items(tx, check_id(namespace, "namespace")))

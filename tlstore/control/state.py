"""Shared state."""

from typing import Any

from tlstore.model.limits import check_id, check_key
from tlstore.storage.tables import state
from tlstore.transaction.access import Handle


class SharedState(Handle):
    """Namespaced JSON values that outlive sessions, such as a user's or an app's state."""

    def _name(self, namespace: str, key: str) -> tuple[str, str]:
        return check_id(namespace, "namespace"), self._access.filtered_key(check_key(key))

    def get(self, namespace: str, key: str, default: Any = None) -> Any:
        """A fresh copy of the value, or `default`."""
        name = self._name(namespace, key)
        return self._access.read(lambda tx: state.get(tx, *name, default))

    def set(self, namespace: str, key: str, value: Any) -> None:
        """Store a value, which may be None. Wrap `get` and `set` in a transaction to change one atomically."""
        name = self._name(namespace, key)
        raw = self._access.encode_under(key, value, "value")
        return self._access.write(lambda tx: state.put(tx, *name, raw))

    def delete(self, namespace: str, key: str) -> bool:
        """Remove a value, and return whether there was one."""
        name = self._name(namespace, key)
        return self._access.write(lambda tx: state.remove(tx, *name))

    def items(self, namespace: str) -> dict[str, Any]:
        """Every value of a namespace, oldest key first."""
        return self._access.read(lambda tx: state.items(tx, check_id(namespace, "namespace")))

"""The lock to hold around an import that is put off until first use."""

import os
import threading

# A child forked in the middle of another thread's import would wait for that import for ever. This handler is
# registered before the storage layer's, so it runs after it: a write in progress may still need to import.
importing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=importing.acquire, after_in_parent=importing.release, after_in_child=importing.release)

"""The lock for this package's caches, which threads share and loader workers inherit."""

from __future__ import annotations

import os
import threading

lock = threading.Lock()
# A fork in the middle of another thread's update would leave the lock held for good.
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

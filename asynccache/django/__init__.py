"""A cache backend for Django, and dependencies and invalidation that follow its ORM.

asynccache imports this by itself in any program that uses one of Django's databases, since it also
has the guards that keep uncommitted and old rows out of the cache.
"""

from asynccache.django import _hooks
from asynccache.django._backend import CacheBackend
from asynccache.django._track import track

__all__ = ["CacheBackend", "track"]

_hooks.install()

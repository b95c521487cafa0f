"""Dependencies and invalidation that follow SQLAlchemy's queries and transactions.

asynccache imports this by itself in any program that imports SQLAlchemy, since it also has the
guards that keep uncommitted and old rows out of the cache.
"""

from asynccache.sqlalchemy import _hooks
from asynccache.sqlalchemy._ledger import invalidate_on_commit
from asynccache.sqlalchemy._rules import table_tag, watch
from asynccache.sqlalchemy._track import track

__all__ = ["invalidate_on_commit", "table_tag", "track", "watch"]

_hooks.install()

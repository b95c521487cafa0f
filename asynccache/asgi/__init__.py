"""HTTP caching and rate limiting for any ASGI application."""

from asynccache.asgi._caching import CacheMiddleware
from asynccache.asgi._limiting import RateLimitMiddleware
from asynccache.asgi._render import ErrorResponse
from asynccache.asgi._rule import Rule

__all__ = ["CacheMiddleware", "ErrorResponse", "RateLimitMiddleware", "Rule"]

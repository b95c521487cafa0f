"""Finding the page that answers a request, and rendering it if there is none."""

import time

from asynccache import LoadTimeout, Overloaded
from asynccache._entries import Address
from asynccache.asgi._page import Page
from asynccache.asgi._protocol import refuse
from asynccache.asgi._render import ClientGone, Render

_MOST_LOOKUPS = 4
"""Enough to follow a `Vary` that itself depends on the request, and no endless chain of them."""


async def answer(render: Render, address: Address, page: Page | None) -> None:
    """Answer the render's request. `page` is the local copy at `address`, if there is one.

    The first response for a URL is stored at the URL's address. A request that differs from it in a
    header named by its `Vary` learns from it which headers count, and looks again at an address
    that has their values.
    """
    route, request, began = render.route, render.request, time.time()
    vary: tuple[bytes, ...] = ()
    try:
        for _ in range(_MOST_LOOKUPS):
            render.alone = bool(route.unshareable) and route.unshareable.has(address)
            try:
                page = page or await route.entries.fetch(address, render, alone=render.alone)
            except (Exception, ClientGone) as error:
                if not render.task and isinstance(error, Overloaded | LoadTimeout):
                    return await refuse(render.send, 503, "Service Unavailable", retry_after=1)
                if not render.task:
                    raise
                if not render.failure:  # The others have stopped waiting, but its client has not.
                    break
            if page is None:
                route.unshareable.note(address)
                break
            if render.alone:
                route.unshareable.forget(address)
            if not (differences := page.differs(request)) or page == render.page:
                if render.task:
                    return await render.answer_with(page)
                waited = began <= page.rendered_at <= time.time()
                outcome = b"fwd=miss; collapsed" if waited else b"hit"
                return await page.answer(request, render.send, outcome)
            if route.rule.detach and not render.failure:  # It may be refreshing that other page.
                await render.close()
                render = render.another()
            vary = tuple(sorted({*vary, *differences}))
            address = route.address(request, request.variant(vary))
            page = route.entries.copy(address)
        return await render.pass_through()
    finally:
        if render.task or route.rule.detach:
            await render.close()

"""The shop's HTTP interface."""

import asyncio
import os
from contextlib import asynccontextmanager
from html import escape
from typing import Annotated

from fastapi import Body, Depends, FastAPI, HTTPException, Path, Query
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from sqlalchemy.ext.asyncio import AsyncSession

from asynccache import CacheUnavailable, LockTimeout
from asynccache.asgi import CacheMiddleware, RateLimitMiddleware, Rule
from examples.shop.catalog import Item, cache, get_item, get_items, ids_on, known_ids
from examples.shop.database import QUERY_LOG, Order, Product, engine, sessions

PAYMENT_SECONDS = 0.05
LARGEST = 2**31 - 1


@asynccontextmanager
async def lifespan(app):
    async with cache:
        yield
    await engine.dispose()


async def open_session():
    async with sessions() as session:
        yield session


Session = Annotated[AsyncSession, Depends(open_session)]
Id = Annotated[int, Path(ge=1, le=LARGEST)]
Amount = Annotated[int, Body(ge=0, le=LARGEST, embed=True)]

app = FastAPI(title="Shop", lifespan=lifespan)
app.add_middleware(
    CacheMiddleware,
    cache=cache,
    routes={"/products/{id}": Rule(60, stale_for=30)},
)
app.add_middleware(
    RateLimitMiddleware,
    limiter=cache.rate_limiter("checkout", rate=10, per=60),
    routes=["/products/{id}/checkout"],
)


@app.middleware("http")  # Added last, so it is outside the cache and its header is not stored.
async def name_the_worker(request, call_next):
    response = await call_next(request)
    response.headers["X-Worker"] = str(os.getpid())
    return response


@app.exception_handler(CacheUnavailable)
@app.exception_handler(LockTimeout)
async def try_later(request, error):
    """Reads outlive an outage of Redis. A lock cannot be had without it."""
    return JSONResponse({"detail": "Try again shortly"}, 503, {"Retry-After": "1"})


@app.get("/", include_in_schema=False)
async def home():
    return RedirectResponse("/docs")


@app.get("/products")
async def list_products(page: Annotated[int, Query(ge=1, le=1000)] = 1) -> list[Item]:
    ids = await ids_on(page)
    items = await get_items(ids)
    return [items[id] for id in ids if id in items]


@app.get("/products/{id}", response_class=HTMLResponse)
async def product_page(id: Id):
    item = await get_item(id)
    if item is None:
        raise HTTPException(404, "No such product")
    name = escape(item.name)
    return (
        f"<!doctype html><title>{name}</title><h1>{name}</h1>"
        f"<p>{item.cents / 100:.2f}, {item.stock} in stock</p>"
    )


@app.post("/products", status_code=201)
async def add_product(
    name: Annotated[str, Body(max_length=200)], cents: Amount, stock: Amount, session: Session
) -> Item:
    session.add(product := Product(name=name, cents=cents, stock=stock))
    await session.flush()
    await known_ids.add(product.id)  # Before the commit, or the filter would deny a real product.
    await session.commit()
    return Item.of(product)


@app.put("/products/{id}/price")
async def set_price(id: Id, cents: Amount, session: Session) -> Item:
    product = await find(session, id)
    product.cents = cents
    await session.commit()  # `track` does the invalidating.
    return Item.of(product)


@app.post("/products/{id}/checkout")
async def checkout(id: Id, session: Session) -> Item:
    async with cache.lock(f"stock:{id}", wait=10):
        product = await find(session, id)  # From the database: never decide on a cached value.
        if not product.stock:
            raise HTTPException(409, "Sold out")
        await asyncio.sleep(PAYMENT_SECONDS)
        session.add(Order(product_id=id, unit=product.stock))
        product.stock -= 1
        await session.commit()
    return Item.of(product)


@app.get("/queries")
async def count_queries() -> int:
    """How many SELECT statements all workers have run."""
    return QUERY_LOG.stat().st_size


async def find(session: AsyncSession, id: int) -> Product:
    if product := await session.get(Product, id):
        return product
    raise HTTPException(404, "No such product")

import pytest

from tests.helpers import STORES, Origin


class Rows(Origin):
    """An origin in which every id that is not negative has a row, whose value is the version."""

    def __init__(self):
        super().__init__()
        self.asked = []

    async def select(self, ids):
        self.asked.append(sorted(ids))
        version = await self.query()
        return {id: version for id in ids if id >= 0}


def cached_rows(cache, origin, ttl=60, **options):
    """It shares its entries with `cached_row`."""

    @cache.cached_many(ttl, **{"over": "ids", "key": "row:{ids}", "tags": ["rows"], **options})
    async def rows(ids: list[int]) -> dict[int, int]:
        return await origin.select(ids)

    return rows


@pytest.fixture(params=STORES)
def url(request, url_of):
    return url_of(request.param)

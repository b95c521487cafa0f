"""A real gunicorn, a real RQ worker and a real uvicorn share entries and a lock."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest
import rq

from tests.blocking.helpers import until
from tests.support.servers import free_port, start_redis

MODULE = "tests.blocking.company"
PROGRAMS = ("gunicorn", "uvicorn", "rq")


class Company:
    def __init__(self, notes, http, ports):
        self.notes, self._http, self._ports = notes, http, ports

    def do(self, program, action):
        if program != "rq":
            url = f"http://127.0.0.1:{self._ports[program]}/{action}"
            return self._http.get(url).raise_for_status().json()
        job = rq.Queue(connection=self.notes).enqueue(f"{MODULE}.act", action)
        until(lambda: job.get_status() in ("finished", "failed"), timeout=60)
        assert job.is_finished, job.latest_result().exc_string
        return job.return_value()

    def is_up(self, program):
        with suppress(httpx.TransportError):
            return self.do(program, "pid")


@contextmanager
def started(command, url, root):
    environment = os.environ | {"REDIS_URL": url}
    with subprocess.Popen(
        [sys.executable, "-m", *command.split()], env=environment, cwd=root, start_new_session=True
    ) as process:
        try:
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)  # The group that it leads, with its workers.


@pytest.fixture(scope="module")
def company(pytestconfig):
    with ExitStack() as stack:
        server = stack.enter_context(start_redis())
        ports = {"gunicorn": free_port(), "uvicorn": free_port()}
        for command in [
            f"gunicorn {MODULE}:site --preload --workers 2 --threads 4 --no-control-socket"
            f" --bind 127.0.0.1:{ports['gunicorn']}",
            f"uvicorn {MODULE}:service --lifespan off --host 127.0.0.1 --port {ports['uvicorn']}",
            # As its settings, the module is imported once, and not again in each job's process.
            f"rq.cli worker --quiet --url {server.url} --config {MODULE}",
        ]:
            stack.enter_context(started(command, server.url, pytestconfig.rootpath))
        http = stack.enter_context(httpx.Client(timeout=60, trust_env=False))
        company = Company(stack.enter_context(server.client()), http, ports)
        until(lambda: all(map(company.is_up, PROGRAMS)), timeout=90)
        yield company


def test_they_share_one_load_and_see_each_others_changes(company):
    notes, callers = company.notes, ["rq", *["gunicorn", "uvicorn"] * 4]
    notes.set("price", 10)
    with ThreadPoolExecutor(len(callers)) as pool:
        prices = pool.map(lambda program: company.do(program, "price"), callers)
        until(lambda: notes.llen("callers") == len(callers), timeout=60)
        notes.set("gate", 1)
        assert list(prices) == [10] * len(callers) and notes.llen("loads") == 1

    for price, writer in enumerate(PROGRAMS, 11):
        # A process loads for every call until its `invalidate_soon` is delivered, so a job does it.
        company.do(writer, "raise_soon" if writer == "rq" else "raise")
        if writer == "rq":  # It only promised "soon", and a job's process leaves by os._exit.
            until(lambda price=price: {company.do(it, "price") for it in callers} == {price})
        assert [company.do(program, "price") for program in callers] == [price] * len(callers)
    assert notes.llen("loads") == 4


def test_they_share_a_lock(company):
    callers = [*["gunicorn", "uvicorn"] * 4, "rq"] * 5
    with ThreadPoolExecutor(9) as pool:
        counts = list(pool.map(lambda program: company.do(program, "count"), callers))
    tokens = list(map(int, company.notes.lrange("tokens", 0, -1)))
    assert sorted(counts) == list(range(1, len(callers) + 1)) and tokens == sorted(set(tokens))

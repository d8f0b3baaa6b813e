"""With `pytest -p tests.on_uvloop`, async tests run on uvloop."""

import uvloop


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}

import asyncio

from nntrainer_cli.server import polling


def test_only_back_to_back_requests_start_polling_and_a_pause_ends_it(monkeypatch):
    now = 0.0
    monkeypatch.setattr(polling, "perf_counter", lambda: now)

    async def record_states():
        nonlocal now
        poller, states = polling.BusyPoller(), []
        for now in (1, 2, 2.0001, 2.0002, 3):
            await asyncio.sleep(0)
            poller.record_request(now)
            states.append(poller.is_polling)
        return states

    assert asyncio.run(record_states()) == [False, False, True, True, False]

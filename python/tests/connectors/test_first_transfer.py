"""Measures the first transfer with a new or restarted peer. It prints the times, and asserts nothing about them."""

import os
from statistics import median

from engines import transfer

ROUNDS = int(os.environ.get("KVREGISTRY_TEST_ROUNDS", "3"))
WARM_TRANSFERS = 5


def timed(asker, peer, plugin):
    """Returns the seconds of the first transfer, and of a warm one."""
    if plugin:
        asker.await_link(peer)
    results = [transfer(asker, peer) for _ in range(1 + WARM_TRANSFERS)]
    assert {result.outcome for result in results} == {"right"}
    return results[0].seconds, median(result.seconds for result in results[1:])


def test_first_transfer(fleet, connector, capsys):
    askers = {plugin: fleet.start(fleet.asker, plugin=plugin) for plugin in (True, False)}
    times = {(event, plugin): [] for event in ("scale-up", "restart") for plugin in askers}
    for round_ in range(-1, ROUNDS):
        for plugin, asker in askers.items():
            peer = fleet.start(fleet.asked, plugin=plugin)
            first = timed(asker, peer, plugin)
            if round_ >= 0:  # The round before warms the asker's own code.
                times["scale-up", plugin].append(first)
                # With a new engine id, since stock would fail the request otherwise.
                peer = fleet.restart(peer, same_id=False)
                times["restart", plugin].append(timed(asker, peer, plugin))
            peer.kill()
    assert (askers[True].ask("queries"), askers[False].ask("queries")) == ([0], [1 + 2 * ROUNDS])

    with capsys.disabled():
        for event in ("scale-up", "restart"):
            (first, warm), (stock_first, stock_warm) = (map(median, zip(*times[event, p], strict=True)) for p in askers)
            print(
                f"\n{connector}, {event}: first/warm {first / warm:.2f}, stock's {stock_first / stock_warm:.2f};"
                f" first/stock's {first / stock_first:.2f}; warm/stock's {warm / stock_warm:.2f}"
                f" (first {first * 1e3:.1f} ms, stock's {stock_first * 1e3:.1f} ms)",
                end=" ",
            )

from concurrent.futures import ThreadPoolExecutor

import pytest

import kvregistry as k


@pytest.mark.parametrize(("first", "second"), [("producer", "consumer"), ("consumer", "producer")])
def test_each_side_hears_under_its_own_request_id(first, second):
    matcher = k.Matcher()
    early = matcher.offer(first, "xfer-1", "cmpl-1-aaaa", [1, 2])
    assert not early.done()
    late = matcher.offer(second, "xfer-1", "cmpl-1-bbbb", [7, 8])
    assert early.result() == k.Match("xfer-1", "cmpl-1-aaaa", "cmpl-1-bbbb", [7, 8])
    assert late.result() == k.Match("xfer-1", "cmpl-1-bbbb", "cmpl-1-aaaa", [1, 2])
    assert len(matcher) == 0


@pytest.mark.parametrize("missing", [None, ""])
def test_a_missing_transfer_id_warns_and_matches_nothing(caplog, missing):
    matcher = k.Matcher()
    assert [matcher.offer(side, missing, "cmpl-1") for side in ("producer", "consumer")] == [None, None]
    assert "'cmpl-1' has no transfer_id" in caplog.text
    assert len(matcher) == 0


def test_a_side_that_never_comes_is_a_timeout_that_names_the_transfer():
    matcher = k.Matcher(timeout=0.05, max_waiting=1)
    ticket = matcher.offer("consumer", "xfer-1", "cmpl-1")
    with pytest.raises(k.TransferTimeout, match=r"'xfer-1'.*no producer came") as caught:
        ticket.result()
    assert (caught.value.transfer_id, caught.value.request_id) == ("xfer-1", "cmpl-1")
    with pytest.raises(k.TransferTimeout):
        matcher.offer("producer", "xfer-1", "too-late").result()


def test_a_full_table_refuses_newcomers_and_still_matches():
    matcher = k.Matcher(max_waiting=1)
    matcher.offer("producer", "xfer-1", "p1")
    with pytest.raises(k.Unmatched, match="max_waiting"):
        matcher.offer("producer", "xfer-2", "p2")
    assert matcher.offer("consumer", "xfer-1", "d1").result().peer_request_id == "p1"


def test_a_retry_keeps_its_place_and_a_rival_is_refused():
    matcher = k.Matcher()
    ticket = matcher.offer("producer", "xfer-1", "p1")
    assert matcher.offer("producer", "xfer-1", "p1") is ticket
    with pytest.raises(k.Unmatched, match="'p1'"):
        matcher.offer("producer", "xfer-1", "p2")


def test_a_cancelled_side_is_not_matched():
    matcher = k.Matcher()
    ticket = matcher.offer("producer", "xfer-1", "p1")
    ticket.cancel()
    with pytest.raises(k.Unmatched, match="cancelled"):
        ticket.result()
    other = matcher.offer("consumer", "xfer-1", "d1")
    ticket.cancel()
    assert (other.done(), len(matcher)) == (False, 1)


def test_threads_wake_each_other():
    matcher = k.Matcher(timeout=60)

    def run(side):
        return [matcher.offer(side, f"xfer-{i}", f"{side}-{i}").result().peer_request_id for i in range(200)]

    with ThreadPoolExecutor() as pool:
        heard = list(pool.map(run, ["producer", "consumer"]))
    assert heard == [[f"{side}-{i}" for i in range(200)] for side in ("consumer", "producer")]

"""Calls, lists and watches, against a server that misbehaves."""

import asyncio

import pytest
from aiohttp import web

from broker.core.caller import Pod
from broker.core.errors import NotYet, Refused, UpstreamError
from broker.kube import cluster as client
from broker.kube import watch
from broker.kube.objects import Object
from broker.kube.tokens import request_token
from tests.lab import pki
from tests.lab.fake_api import fake_api, item, page, running, stream, until

GARBAGE = {
    "html": b"<html>",
    "empty": b"",
    "not UTF-8": b'{"metadata": {"name": "\xff"}}',
    "a list": b"[]",
    "no items": b'{"metadata": {"resourceVersion": "1"}}',
    "bad item": b'{"metadata": {"resourceVersion": "1"}, "items": [7]}',
    "deep": b'{"x":' + b"[" * 200_000,
}


@pytest.fixture
async def api(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "MAX_BACKOFF", 0.02)
    async with fake_api(pki.Authority(tmp_path)) as server:
        yield server


class Seen:
    def __init__(self, api, cluster=None):
        self.news = []
        self.watch = watch.Watch(cluster or api.client(), "/things", Object, self, {"labelSelector": "a=b"})

    def listed(self, items):
        self.news.append([each.metadata.name for each in items])

    def changed(self, each):
        self.news.append(f"+{each.metadata.name}")

    def deleted(self, each):
        self.news.append(f"-{each.metadata.name}")


def in_turn(*answers):
    """And after those, a watch with nothing to say."""
    left = list(answers)

    def answer(request):
        reply = left.pop(0) if left else stream
        return reply(request) if callable(reply) else reply

    return answer


def status(code, message="no", **headers):
    return web.json_response({"kind": "Status", "message": message}, status=code, headers=headers)


@pytest.mark.parametrize("garbage", GARBAGE)
async def test_garbage_is_never_taken_for_an_empty_list(api, garbage):
    api.answer = lambda _: GARBAGE[garbage]
    with pytest.raises(UpstreamError):
        await watch.list_all(api.client(), "/things", Object, {})


async def test_a_refusal_carries_its_status_and_pause_and_a_redirect_is_not_followed(api):
    api.answer = in_turn(status(429, "slow\x1b down", **{"Retry-After": "7"}), status(307, Location=f"{api.url}/b"))
    with pytest.raises(client.ApiError, match="429: slow  down") as caught:
        await api.client().call("GET", "/a", Object)
    assert (caught.value.status, caught.value.retry_after) == (429, 7)
    with pytest.raises(client.ApiError, match="307"):
        await api.client().call("GET", "/a", Object)
    assert [each.path for each in api.requests] == ["/a", "/a"]


async def test_a_reply_has_a_limit(api, monkeypatch):
    monkeypatch.setattr(client, "MAX_REPLY_BYTES", 2**20)
    api.answer = lambda _: b" " * 2**20 + b"{}"
    with pytest.raises(UpstreamError, match="limit of 1 MiB"):
        await api.client().call("GET", "/a", Object)


async def test_a_list_has_a_limit(api, monkeypatch):
    monkeypatch.setattr(watch, "MAX_PAGES", 5)
    api.answer = lambda _: page(item("a"), more="again")
    with pytest.raises(UpstreamError, match="limit of 5 pages"):
        await watch.list_all(api.client(), "/things", Object, {})


async def test_a_list_that_fails_halfway_is_not_reported(api):
    first = page(item("a"), more="next")
    api.answer, seen = in_turn(first, status(410), first, page(item("b"))), Seen(api)
    async with running(seen.watch.run()):
        await until(lambda: not seen.watch.problem)
    assert seen.news == [["a", "b"]]
    assert [each.query.get("continue") for each in api.requests] == [None, "next", None, "next", None]
    assert {each.query["labelSelector"] for each in api.requests} == {"a=b"}


async def test_after_an_outage_a_watch_goes_on_from_its_last_version(api):
    events = ("ADDED", item("b", "2")), ("DELETED", item("a", "3")), ("BOOKMARK", item("", "9"))
    answers = page(item("a")), lambda request: stream(request, *events, stay=False), status(500), b"<html"
    api.answer, seen = in_turn(*answers), Seen(api)
    async with running(seen.watch.run()):
        await until(lambda: len(api.requests) == 5 and not seen.watch.problem)
    assert seen.news == [["a"], "+b", "-a"]
    assert api.requests[-1].query["resourceVersion"] == "9"


@pytest.mark.parametrize(
    "trouble",
    [
        lambda _: status(410),
        lambda request: stream(request, ("ERROR", {"code": 410})),
        lambda request: stream(request, b"<html>"),
        lambda request: stream(request, ("SURPRISE", item("x"))),
        lambda request: stream(request, ("ADDED", item("x" * watch.MAX_EVENT_BYTES))),
    ],
    ids=["410", "410 as an event", "garbage", "unknown type", "over the limit"],
)
async def test_a_watch_that_cannot_go_on_lists_again(api, trouble):
    api.answer, seen = in_turn(page(item("a")), trouble, page(item("b"), version="5")), Seen(api)
    async with running(seen.watch.run()):
        await until(lambda: len(api.requests) == 4)
    assert seen.news == [["a"], ["b"]]
    assert api.requests[-1].query["resourceVersion"] == "5"


async def test_a_quiet_watch_ends_within_our_patience_and_only_one_that_overruns_is_trouble(api, monkeypatch, capsys):
    patience, opened = [], (cluster := api.client()).open
    cluster.open = lambda *args, **options: patience.append(options.get("timeout")) or opened(*args, **options)
    api.answer, seen = in_turn(page(item("a")), *[lambda request: stream(request, stay=False)] * 2), Seen(api, cluster)
    async with running(seen.watch.run()):
        await until(lambda: len(api.requests) == 4)
    for request, timeout in zip(api.requests[1:], patience[1:], strict=True):
        assert int(request.query["timeoutSeconds"]) < (timeout.sock_read or timeout.total) <= 90
    assert "cannot watch" not in capsys.readouterr().err

    monkeypatch.setattr(watch, "WATCH_SECONDS", (0, 0))
    monkeypatch.setattr(watch, "WATCH_OVERRUN", 0.2)
    async with running(seen.watch.run()):
        await until(lambda: "cannot watch" in capsys.readouterr().err)


async def test_watches_leave_the_connections_to_the_calls(api, monkeypatch):
    monkeypatch.setattr(client, "MAX_CONNECTIONS", 1)
    api.answer, cluster = lambda request: stream(request) if "watch" in request.query else page(), api.client()
    one, two = Seen(api, cluster), Seen(api, cluster)
    async with running(one.watch.run()), running(two.watch.run()):
        await until(lambda: not one.watch.problem and not two.watch.problem)
        assert await asyncio.gather(*(watch.list_all(cluster, "/a", Object, {}) for _ in range(3))) == [([], "1")] * 3


def granted(token="t", expiry="2030-01-01T00:00:00Z"):
    return {"status": {"token": token, "expirationTimestamp": expiry}}


async def test_a_token_has_the_granted_expiry_and_the_lifetime_that_hides_a_year_is_avoided(api):
    async def answer(request):
        return granted(str((await request.json())["spec"]["expirationSeconds"]))

    api.answer = answer
    credential = await request_token(api.client(), "ns", "account", 3607)
    assert (credential.token.reveal(), credential.expires_at) == ("3600", 1893456000)


@pytest.mark.parametrize(
    ("reply", "pod", "error"),
    [
        (granted(""), None, UpstreamError),
        (granted("t\n"), None, UpstreamError),
        (granted("t" * 70_000), None, UpstreamError),
        (granted(expiry="2030-01-01T00:00:00"), None, UpstreamError),
        ({"status": {}}, None, UpstreamError),
        (500, None, UpstreamError),
        (401, None, UpstreamError),
        (404, None, Refused),
        (404, Pod("uid", "ns", "pod"), NotYet),
    ],
)
async def test_only_a_definite_no_counts_as_a_refusal(api, reply, pod, error):
    api.answer = lambda _: status(reply) if isinstance(reply, int) else reply
    with pytest.raises(error):
        await request_token(api.client(), "ns", "account", 600, bound_to=pod)


@pytest.mark.parametrize(
    ("readyz", "error"), [(200, Refused), (404, Refused), (500, UpstreamError), (403, UpstreamError)]
)
async def test_a_403_is_a_refusal_unless_the_server_is_not_ready(api, readyz, error):
    api.answer = lambda request: status(readyz) if request.path == "/readyz" else status(403, "the reason")
    with pytest.raises(error, match="the reason"):
        await request_token(api.client(), "ns", "account", 600)


async def test_a_403_from_just_before_the_server_was_ready_is_no_refusal(api):
    api.answer = in_turn(status(403), b"ok", granted("good"))
    assert (await request_token(api.client(), "ns", "account", 600)).token.reveal() == "good"

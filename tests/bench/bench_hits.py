"""Cache hits on both sockets, with caller checks, policy, metrics and audit on, and the memory that it takes."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

from tests.bench import peers
from tests.bench.harness import Row, interleaved, resident_mib
from tests.lab.processes import wait_for
from tests.lab.product import ME, Daemon, local_jwt

ROUNDS, HTTP_CALLS, GRPC_CALLS, STALLED_CALLERS = 9, 24_000, 8_000, 32


@contextlib.contextmanager
def stalled_upstream(daemon):
    """Adds a credential whose API server accepts and says nothing, with callers waiting for it throughout."""
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor(STALLED_CALLERS) as pool:
        account = {"kind": "service-account", "namespace": "n", "service_account": "s", "allow": ME}
        daemon.config["credentials"]["stalled"] = account
        daemon.config["clusters"] = {
            "local": {"server": f"https://127.0.0.1:{silent.getsockname()[1]}", "token_from": "a"}
        }
        assert daemon.reload()

        def waiting():
            for _ in range(STALLED_CALLERS - int(daemon.metric("nodecred_requests_in_flight"))):
                pool.submit(daemon.http, "/v1/credentials/stalled")
            return daemon.metric("nodecred_requests_in_flight") >= STALLED_CALLERS

        def while_stalled(load):
            return lambda: wait_for(waiting, "callers to wait for the stalled upstream") and load()

        yield while_stalled


def rates(loads):
    return [load.rate for load in loads]


def p99s(loads):
    return [load.p99_ms for load in loads]


def measure(folder):
    with (
        Daemon(folder, {"a": local_jwt(lifetime="1h")}) as daemon,
        peers.vault_proxy(folder / "vault") as (proxy, vault_load),
        peers.bare_grpc(folder / "bare", daemon.get("a").token) as bare,
    ):

        def on_http():
            return peers.http_load(daemon.run_dir / "http.sock", "/v1/credentials/a", HTTP_CALLS)

        def on_grpc():
            return peers.grpc_load(daemon.run_dir / "broker.sock", "a", GRPC_CALLS)

        http, vault, grpc, bare_grpc, our_memory, its_memory = interleaved(
            ROUNDS,
            on_http,
            lambda: vault_load(HTTP_CALLS),
            on_grpc,
            lambda: peers.grpc_load(bare, "a", GRPC_CALLS),
            lambda: resident_mib(daemon.pid),
            lambda: resident_mib(proxy.pid),
        )
        # A failed gRPC call is an HTTP 200 too.
        assert daemon.metric("nodecred_requests_total", door="grpc", result="ok") == ROUNDS * GRPC_CALLS + 1

        rows = ("http.sock", http, "Vault Proxy", vault, 1.0), ("broker.sock", grpc, "bare grpc.aio", bare_grpc, 0.75)
        for door, ours, peer, theirs, aim in rows:
            yield Row(f"Cache hits on {door}", "a second", rates(ours), peer, rates(theirs), at_least=0.6, aim=aim)
            yield Row(f"p99 on {door}", "ms", p99s(ours), peer, p99s(theirs))
        yield Row(
            "Resident memory, one local-jwt credential",
            "MiB",
            our_memory,
            "Vault Proxy",
            its_memory,
            at_most=0.4,
            aim=0.3,
        )

        with stalled_upstream(daemon) as while_stalled:
            stalled = interleaved(ROUNDS, while_stalled(on_http), while_stalled(on_grpc))
        for (door, calm, *_), loads in zip(rows, stalled, strict=True):
            yield Row(f"p99 on {door} while another upstream stalls", "ms", p99s(loads), "with none", p99s(calm))

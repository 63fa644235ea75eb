"""Memory and idle CPU with every source and 250 pods, and how time and memory grow to 2,500."""

import statistics
import time

from tests.bench import peers
from tests.bench.harness import Row, cpu_seconds, interleaved, resident_mib
from tests.lab.busy_node import BusyNode
from tests.lab.simulated_pods import settled

USUAL, TENFOLD = 250, 2500
IDLE_ROUNDS, IDLE_SECONDS = 5, 12


def measure(folder):
    with BusyNode(folder) as busy, peers.vault_proxy(folder / "vault") as (proxy, vault_load):
        daemon, pods = busy.daemon, []

        def grow_to(count):
            """The daemon's CPU milliseconds for each new pod."""
            before, more = cpu_seconds(daemon.pid), count - len(pods)
            for _ in range(more):
                pods.append(pod := busy.start_pod(f"app-{len(pods)}"))
                assert settled(pod.azure_token)[0] == settled(pod.google)[0] == 200
            return 1000 * (cpu_seconds(daemon.pid) - before) / more

        def hit_cost():
            before = cpu_seconds(daemon.pid)
            assert {pod.azure_token()[0] for pod in pods[:USUAL]} == {200}
            return 1000 * (cpu_seconds(daemon.pid) - before) / USUAL

        def idle_percent():
            before = cpu_seconds(daemon.pid)
            time.sleep(IDLE_SECONDS)
            return 100 * (cpu_seconds(daemon.pid) - before) / IDLE_SECONDS

        for name in ("boot", "jwt", "account", "acr", "agent", "baked"):
            daemon.get(name)
        daemon.get("gar", registry="gcr.io")
        grow_to(1)
        assert daemon.http(f"/v1/pods/{pods[0].namespace}/{pods[0].name}/login")[0] == 200
        base = resident_mib(daemon.pid)
        usual_start, usual_hits = grow_to(USUAL), [hit_cost() for _ in range(5)]
        vault_load(24_000)
        ours, theirs = interleaved(3, lambda: resident_mib(daemon.pid), lambda: resident_mib(proxy.pid))
        yield Row(
            "Resident memory, every source and 250 pods", "MiB", ours, "Vault Proxy", theirs, at_most=0.5, aim=0.4
        )
        yield Row(
            "Idle CPU, 250 pods", "% of a core", [idle_percent() for _ in range(IDLE_ROUNDS)], at_most=0.5, aim=0.1
        )

        tenfold_start, at_usual = grow_to(TENFOLD), "with 250 pods"
        yield Row(
            "CPU to take on a pod, up to 2,500 pods", "ms", [tenfold_start], at_usual, [usual_start], at_most=1.25
        )
        yield Row(
            "CPU for a cache hit, with 2,500 pods",
            "ms",
            [hit_cost() for _ in range(5)],
            at_usual,
            usual_hits,
            at_most=1.25,
        )
        added = resident_mib(daemon.pid) - base, statistics.median(ours) - base
        yield Row("Memory that 2,500 pods add", "MiB", [added[0]], at_usual, [added[1]], at_most=10)
        yield Row("Idle CPU, 2,500 pods", "% of a core", [idle_percent()], at_most=5)

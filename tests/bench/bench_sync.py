"""The secret sync beside a kubectl loop, how soon it reacts, and what it sends once it has settled."""

import json
import time

from tests.bench.harness import Row, cpu_seconds, interleaved
from tests.bench.syncing import clusters, first_sync, remove_secrets, team_of
from tests.lab.processes import wait_for
from tests.lab.sync import SYNC_USER, secret_path

ACCOUNTS, SAMPLE, QUIET_SECONDS = 1000, 20, 10


def kubectl_loop(team):
    remove_secrets(team.pair)
    started = time.monotonic()
    for namespace, name in team.places[:SAMPLE]:
        token = team.provisioner.kubectl("-n", namespace, "create", "token", name, "--duration=1h").stdout
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": {"token": token}}
        team.workload.kubectl("-n", namespace, "apply", "--server-side", "-f", "-", input=json.dumps(secret))
    return SAMPLE / (time.monotonic() - started)


def reactions(team):
    def seconds(act):
        started = time.monotonic()
        namespace = act()
        wait_for(lambda: team.token(namespace), "the Secret", interval=0.005)
        return time.monotonic() - started

    def delete(namespace):
        team.workload.api("DELETE", secret_path(namespace))
        return namespace

    def create(namespace):
        return team.workload.api("POST", "/api/v1/namespaces", {"metadata": {"name": namespace}})["metadata"]["name"]

    late = [team.account(in_workload=False) for _ in range(5)]
    yield "A new account has its Secret", [seconds(team.account) for _ in late]
    yield "A late namespace has its Secret", [seconds(lambda each=each: create(each)) for each in late]
    yield "A deleted Secret is back", [seconds(lambda each=each: delete(each)) for each in late]


def measure(folder):
    with clusters(folder, audit=True) as pair:
        team = team_of(pair, ACCOUNTS)

        def ours():
            with first_sync(team, folder) as (_, seconds):
                return ACCOUNTS / seconds

        def calls():
            made = pair.provisioner.requests_by(pair.provisioner_user) + pair.workload.requests_by(SYNC_USER)
            return sum(each["verb"] != "watch" for each in made)

        rates, peer_rates = interleaved(3, ours, lambda: kubectl_loop(team))
        peer = "kubectl create token and apply"
        yield Row(
            "First sync of 1,000 accounts, with the daemon's start", "a second", rates, peer, peer_rates, at_least=10
        )

        with first_sync(team, folder) as (daemon, _):
            before, cpu = calls(), cpu_seconds(daemon.pid)
            time.sleep(QUIET_SECONDS)
            used = (cpu_seconds(daemon.pid) - cpu) / QUIET_SECONDS
            yield Row(f"Settled: calls other than watches in {QUIET_SECONDS} s", "calls", [calls() - before], at_most=0)
            yield Row("Settled: CPU", "% of a core", [100 * used], at_most=0.5, aim=0.1)
            for work, values in reactions(team):
                yield Row(work, "s", values, at_most=2)

"""What the two sync benchmarks share."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

from tests.lab.processes import wait_for
from tests.lab.sync import Team, manifests, two_clusters

NAMESPACES = [f"team-{number}" for number in range(50)]


@contextlib.contextmanager
def clusters(folder, **options):
    with two_clusters(folder, qps=200, **options) as pair:
        role, _ = manifests("rbac/sync-provisioner.yaml")
        del role["rules"][1]["resourceNames"]  # every account here has a name of its own
        pair.provisioner.apply(role)
        for namespace in NAMESPACES:
            pair.provisioner.namespace(namespace)
            pair.workload.namespace(namespace)
        yield pair


def team_of(pair, size):
    team = Team(pair)
    team.places = [(NAMESPACES[number % len(NAMESPACES)], f"{team.name}-{number}") for number in range(size)]

    def create(place):
        body = {"metadata": {"name": place[1], "labels": {"team": team.name}}}
        pair.provisioner.api("POST", f"/api/v1/namespaces/{place[0]}/serviceaccounts", body)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(create, team.places))
    return team


def remove_secrets(pair):
    for namespace in NAMESPACES:
        pair.workload.api("DELETE", f"/api/v1/namespaces/{namespace}/secrets", timeout=120)


@contextlib.contextmanager
def first_sync(team, folder):
    """Gives the daemon, and the seconds from its launch until every Secret is written."""
    remove_secrets(team.pair)
    daemon, size = team.daemon(folder / str(time.monotonic_ns())), len(team.places)
    started = time.monotonic()
    with daemon:
        wait_for(lambda: daemon.log().count('"created"') >= size, "every Secret", 900, interval=0.1)
        seconds = time.monotonic() - started
        for place in team.places[:: size // 5]:
            team.wait_token(*place)
        yield daemon, seconds

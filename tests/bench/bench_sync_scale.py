"""Ten times the accounts cost no more than ten times as much. It takes several minutes."""

from tests.bench.harness import Row, cpu_seconds, interleaved, resident_mib
from tests.bench.syncing import clusters, first_sync, team_of


def measure(folder):
    with clusters(folder) as pair:
        large, small = team_of(pair, 10_000), team_of(pair, 1000)

        def cost(team):
            with first_sync(team, folder) as (daemon, seconds):
                return seconds, cpu_seconds(daemon.pid), resident_mib(daemon.pid)

        of_large, of_small = interleaved(2, lambda: cost(large), lambda: cost(small))
        for index, (what, unit) in enumerate([("time", "s"), ("the daemon's CPU", "s"), ("resident memory", "MiB")]):
            values, peer_values = ([each[index] for each in costs] for costs in (of_large, of_small))
            yield Row(f"First sync of 10,000 accounts: {what}", unit, values, "1,000 accounts", peer_values, at_most=10)

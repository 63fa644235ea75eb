"""What benchmarks share: interleaved rounds, medians with their spread, and a row for each result."""

import statistics
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Row:
    """`values` has one number for each round. With a `peer`, the bounds apply to the ratio of the two in a round."""

    work: str
    unit: str
    values: list[float]
    peer: str = ""
    peer_values: list[float] | None = None
    at_most: float | None = None
    at_least: float | None = None
    aim: float | None = None

    @property
    def judged(self):
        if self.peer_values is None:
            return self.values
        return [ours / theirs for ours, theirs in zip(self.values, self.peer_values, strict=True)]

    @property
    def holds(self):
        middle = statistics.median(self.judged)
        return (self.at_most is None or middle <= self.at_most) and (self.at_least is None or middle >= self.at_least)

    def __str__(self):
        text = f"{self.work}: {spread(self.values)} {self.unit}"
        if self.peer_values:
            text += f"\n    {self.peer}: {spread(self.peer_values)} {self.unit}; ratio {spread(self.judged)}"
        bounds = {"at most": self.at_most, "at least": self.at_least, "aim": self.aim}
        if wanted := ", ".join(f"{word} {bound:g}" for word, bound in bounds.items() if bound is not None):
            text += f"\n    {'holds' if self.holds else 'MISSED'}: {wanted}"
        return text


def spread(values):
    def number(value):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    middle = number(statistics.median(values))
    return f"{middle} ({number(min(values))} to {number(max(values))})" if len(values) > 1 else middle


def interleaved(rounds, *measures):
    """Runs each in turn, in alternating order, so that a busy moment hits all alike. Gives a list for each."""
    results = [[] for _ in measures]
    for number in range(rounds):
        for index in range(len(measures))[:: -1 if number % 2 else 1]:
            results[index].append(measures[index]())
    return results


def resident_mib(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1024


def cpu_seconds(pid):
    return sum(int(task.read_text().split()[0]) for task in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9

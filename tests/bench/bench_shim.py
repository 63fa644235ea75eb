"""One call of the installed shim on a warm cache, and a thousand callers on a cold one."""

import asyncio
import statistics
import subprocess
import time

from tests.bench import peers
from tests.bench.harness import Row, interleaved
from tests.lab import installs
from tests.lab.load import ask_at_once
from tests.lab.processes import environment
from tests.lab.product import Daemon, local_jwt

ROUNDS, CALLS = 15, 20


def timer(argv, env):
    env = environment({**env, "PYTHONPATH": None})

    def one_call():
        started = time.perf_counter()
        printed = subprocess.run(argv, env=env, stdout=subprocess.PIPE, check=True).stdout
        took = time.perf_counter() - started
        assert b"ExecCredential" in printed
        return 1000 * took

    return lambda: statistics.median(one_call() for _ in range(CALLS))


def as_the_bundle_has_it(shim):
    """With the two lines that install.sh puts at its head."""
    packages = next(shim.parent.parent.glob("lib/*/site-packages"))
    head = f"#!{shim.with_name('python')} -IS\nimport sys; sys.path.append('{packages}')\n"
    copy = shim.with_name("bundled")
    copy.write_text(head + shim.read_text().partition("\n")[2])
    copy.chmod(0o755)
    return copy


def measure(folder):
    shim = installs.install(installs.build_wheel(folder), folder / "venv", "--no-deps") / "nodecred-exec"
    credentials = {"warm": local_jwt(), "cold": local_jwt()}
    with Daemon(folder, credentials) as daemon, peers.kubelogin(folder, daemon.get("warm").token) as kubelogin:
        shims = (timer([each, "warm"], daemon.client_env) for each in (shim, as_the_bundle_has_it(shim)))
        by_pip, bundled, theirs = interleaved(ROUNDS, *shims, timer(*kubelogin))
        for how, ours in (("installed by pip", by_pip), ("installed from the bundle", bundled)):
            yield Row(f"One shim call, {how}", "ms", ours, "kubelogin get-token", theirs, at_most=1.0, aim=0.75)

        assert len(set(asyncio.run(ask_at_once(daemon, "cold", 1000)))) == 1
        mints = daemon.metric("nodecred_mints_total", credential="cold")
        yield Row("1,000 callers at once on a cold key", "mints", [mints], at_most=1)

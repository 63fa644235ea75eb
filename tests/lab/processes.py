"""Starting programs, and waiting for them."""

import atexit
import os
import random
import shlex
import signal
import socket
import subprocess
import time
from pathlib import Path

# Everything that was started, so that a failed test can show the logs.
started = []
_given_ports = set()


class Process:
    """A program in the background, whose output is appended to a file. It runs once started or entered.

    `env` is laid over this process's environment; None removes a variable. Other options go to Popen.
    """

    def __init__(self, argv, log_file, env=None, **options):
        self.argv, self.log_file, self.env = [str(word) for word in argv], Path(log_file), env or {}
        self._options = {"stdin": subprocess.DEVNULL, **options}
        self._child = None

    def __enter__(self):
        return self if self.running else self.start()

    def __exit__(self, *_):
        self.stop()

    @property
    def pid(self):
        return self._child.pid

    @property
    def running(self):
        return self._child is not None and self._child.poll() is None

    @property
    def returncode(self):
        return self._child.poll()

    def start(self):
        assert not self.running, f"{self.argv[0]} already runs"
        with self.log_file.open("ab") as log:
            self._child = subprocess.Popen(
                self.argv, stdout=log, stderr=log, env=environment(self.env), start_new_session=True, **self._options
            )
        if self not in started:
            started.append(self)
        return self

    def signal(self, number):
        self._child.send_signal(number)

    def freeze(self):
        """SIGSTOP. Its threads run on for a moment after the signal, so this waits until all have stopped."""
        self.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def wait(self, timeout=30):
        return self._child.wait(timeout)

    def stop(self, timeout=10):
        """SIGTERM, then SIGKILL if that is not enough. Gives the exit status."""
        if self.running:
            self.signal(signal.SIGTERM)
            self.signal(signal.SIGCONT)
            try:
                self.wait(timeout)
            except subprocess.TimeoutExpired:
                self.kill()
        return self._child and self.returncode

    def kill(self):
        if self.running:
            os.killpg(self.pid, signal.SIGKILL)  # the group is its own, and its id is held until the wait
            self.wait()

    def restart(self):
        self.stop()
        return self.start()

    def log(self):
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""

    def tail(self, lines=25):
        return "\n".join(line[:400] for line in self.log().splitlines()[-lines:])

    def wait_for(self, predicate, what, timeout=30):
        """Like the function, but fails at once, with the log, if this program ends first."""

        def check():
            ended = not self.running
            try:
                value = predicate()
            except OSError:
                if not ended:
                    raise
                value = None
            if ended and not value:
                raise RuntimeError(f"{self.argv[0]} ended with {self.returncode} before {what}:\n{self.tail()}")
            return value

        return wait_for(check, what, timeout)


def environment(changes=None):
    return {name: str(value) for name, value in {**os.environ, **(changes or {})}.items() if value is not None}


def run(argv, *, input=None, env=None, check=True, timeout=60, **options):
    """Runs a program to its end and captures its output as text. A failure shows that output."""
    argv = [str(word) for word in argv]
    done = subprocess.run(
        argv, input=input or "", env=environment(env), capture_output=True, text=True, timeout=timeout, **options
    )
    if check and done.returncode:
        raise RuntimeError(f"{shlex.join(argv)} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done


def wait_for(predicate, what, timeout=30, interval=0.05):
    """Gives the first truthy value of `predicate()`. An OSError, such as a refused connection, means not yet."""
    deadline = time.monotonic() + timeout
    while True:
        error = None
        try:
            if value := predicate():
                return value
        except OSError as caught:
            error = caught
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what}") from error
        time.sleep(interval)


def free_port():
    """A port below the ephemeral range, so that no outgoing connection takes it while its server is down."""
    while True:
        port = random.SystemRandom().randrange(12000, 32000)
        with socket.socket() as probe:
            try:
                probe.bind(("", port))
            except OSError:
                continue
        if port not in _given_ports:
            _given_ports.add(port)
            return port


@atexit.register
def _kill_leftovers():
    for process in started:
        process.kill()

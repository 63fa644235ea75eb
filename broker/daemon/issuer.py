"""The issuer: starts and stops its parts."""

import asyncio

import grpc

from broker import __version__
from broker.callers.peers import AnonymousPeer
from broker.core import log
from broker.core.clock import Clock
from broker.core.errors import BrokerError, SetupError
from broker.daemon.process import Jobs
from broker.daemon.sockets import Sockets, bound_address
from broker.daemon.systemd import Notifier
from broker.doors.listener import Listener
from broker.doors.monitoring import Monitoring
from broker.issuer.approver import Approver
from broker.issuer.config import IssuerConfig
from broker.issuer.join import MAX_PROOF_BYTES, Join
from broker.issuer.rbac_guard import refuse_if_stock_approver_would_approve
from broker.issuer.tokens import GROUP, Tokens
from broker.kube.cluster import Cluster
from broker.kube.login import ClusterConfig
from broker.proto import issuer_pb2_grpc

RBAC_CHECK_INTERVAL = 10.0


class IssuerDaemon:
    def __init__(self, config: IssuerConfig, jobs: Jobs) -> None:
        self._settings, self._jobs = config.issuer, jobs
        self._cluster = Cluster("local", ClusterConfig(kubeconfig=config.issuer.kubeconfig))
        self._cluster.login.get()
        self._tokens = Tokens(self._cluster, config.issuer.token_lifetime, Clock())
        self._approver = Approver(self._cluster)
        self._join = Join([(each.kind, each.build()) for each in config.attestors], self._tokens)
        self._rbac_problem = "RBAC is not checked yet"

    async def run(self) -> None:
        notifier, metrics = Notifier(), Sockets().get(("issuer.metrics", self._settings.metrics))
        server = await self._start_grpc()
        monitoring = Monitoring(lambda: self._rbac_problem or self._approver.watch.problem)
        self._jobs.become(
            {
                "approver": self._approver.run,
                "cleaner": self._tokens.keep_clean,
                "rbac": self._keep_checking_rbac,
                "metrics": Listener(metrics, AnonymousPeer, monitoring).run,
                "watchdog": notifier.feed_watchdog,
            }
        )
        log.info("serving", version=__version__, listen=self._settings.listen, metrics=bound_address(metrics))
        notifier.ready("serving")
        await self._jobs.stop.wait()
        notifier.send("STOPPING=1")
        await server.stop(3)
        self._jobs.become({})
        await self._jobs.ended()
        await self._cluster.close()

    async def _start_grpc(self) -> grpc.aio.Server:
        options = {
            "grpc.max_receive_message_length": MAX_PROOF_BYTES,
            "grpc.server_handshake_timeout_ms": 10_000,
            "grpc.max_connection_idle_ms": 10_000,
            "grpc.so_reuseport": 0,
        }
        server = grpc.aio.server(options=list(options.items()))
        issuer_pb2_grpc.add_IssuerServicer_to_server(self._join, server)
        try:
            server.add_secure_port(self._settings.listen, grpc.ssl_server_credentials([self._settings.read_key_pair()]))
        except RuntimeError:
            raise SetupError(
                f"cannot listen on {self._settings.listen} (issuer.listen); free it or choose another"
            ) from None
        await server.start()
        return server

    async def _keep_checking_rbac(self) -> None:
        """Each mint checks too. This is so that the operator hears of it before a node does."""
        while True:
            try:
                await refuse_if_stock_approver_would_approve(self._cluster, "probe0", [GROUP])
                self._rbac_problem = ""
            except BrokerError as error:
                if error.message != self._rbac_problem:
                    log.error("cannot mint", problem=error.message)
                self._rbac_problem = error.message
            await asyncio.sleep(1 if self._rbac_problem else RBAC_CHECK_INTERVAL)

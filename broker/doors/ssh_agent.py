from broker.core.clock import Clock
from broker.core.service import Service


class SshAgent:
    def __init__(self, service: Service, credential: str, clock: Clock) -> None:
        raise NotImplementedError

from broker.core.clock import Clock
from broker.core.service import Service


class Metadata:
    def __init__(self, service: Service, clock: Clock) -> None:
        raise NotImplementedError

def ssh_ca() -> None:
    raise NotImplementedError

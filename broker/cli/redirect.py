def redirect() -> None:
    raise NotImplementedError

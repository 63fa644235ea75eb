def enroll() -> None:
    raise NotImplementedError

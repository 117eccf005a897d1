def detect() -> str | None:
    return None

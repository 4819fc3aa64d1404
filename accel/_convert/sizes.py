"""Counts of bytes, as warnings and reports show them."""


def readable(count: int) -> str:
    return f"{count / 2**20:.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"

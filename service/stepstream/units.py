"""Numbers as people read them."""


def short_count(number: float) -> str:
    for scale, unit in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= scale:
            return f"{number / scale:.2f}{unit}"
    return f"{number:.0f}"


def short_size(nbytes: int) -> str:
    for scale, unit in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"


def counted(number: float, noun: str) -> str:
    return f"{number:,.12g} {noun}{'' if number == 1 else 's'}"

"""Makes the user's text safe to show."""


def printable(text: str) -> str:
    """Spells out control characters, changes of direction and lone surrogates."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)

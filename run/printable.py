def printable(text: str) -> str:
    """Other programs' and users' words, unable to steer the terminal that shows them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))

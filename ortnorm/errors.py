"""The package's exception type, and the formatting of untrusted text for messages."""


class OrtnormError(Exception):
    """Raised for an unusable model, file or option. The message is one line that names the subject and the cause."""


def escape_control_characters(text: object) -> str:
    """Escape unprintable characters, so that `text` cannot move the cursor, recolour the terminal or start a line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def get_first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]

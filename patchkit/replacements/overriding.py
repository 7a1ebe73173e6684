"""Change an object for the length of a block."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def overridden(holder: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of one instance, and then leave it exactly as it was."""
    attributes = vars(holder)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        if previous:
            attributes.update(previous)
        else:
            del attributes[name]

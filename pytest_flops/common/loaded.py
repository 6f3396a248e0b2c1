"""Classes of libraries that this package must not import."""

from __future__ import annotations

import sys


def loaded_types(*paths: str) -> tuple[type, ...]:
    """Return the classes at paths such as "torch.nn:Module", for `isinstance`.

    A class whose module is not imported is left out, since nothing can be an instance of it.
    """
    found = []
    for path in paths:
        module, _, name = path.partition(":")
        # `getattr` would make a lazy package import the class, so its dict is read instead.
        cls = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if isinstance(cls, type):
            found.append(cls)
    return tuple(found)

"""Letting a user's `pytester` tests count models in several runs of one process.

After each run, pytester takes that run's imports out of `sys.modules`. The next run would import
Dynamo and Triton again, which aborts the interpreter, and would get a second copy of our classes.
"""

from __future__ import annotations

import atexit
import site
import sys
import sysconfig
import types

import pytest

_PACKAGE = "pytest_flops"
_ENGINES = (f"{_PACKAGE}.engines.torch", f"{_PACKAGE}.engines.jax")
_kept: dict[str, types.ModuleType] = {}
atexit.register(_kept.clear)  # The libraries then shut down in their usual order.


class LibraryKeeper:
    """A plugin that puts the libraries that a count has loaded back into `sys.modules`."""

    def __init__(self) -> None:
        _restore()
        _forget_unloaded_modules()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        _restore()  # The test before this one may have run pytest.

    def pytest_unconfigure(self) -> None:
        if not any(engine in sys.modules for engine in _ENGINES):
            return
        folders = (
            sysconfig.get_path("stdlib"),
            site.getusersitepackages(),
            *site.getsitepackages(),
        )
        modules = dict(sys.modules)
        # The user's own modules are left out, since the next run may have other ones.
        installed = {_PACKAGE} | {
            name
            for name, module in modules.items()
            if "." not in name and str(getattr(module, "__file__", "")).startswith(folders)
        }
        _kept.update((name, modules[name]) for name in modules if name.split(".")[0] in installed)


def _restore() -> None:
    for name in _kept.keys() - sys.modules.keys() if _kept else ():
        sys.modules[name] = _kept[name]


def _forget_unloaded_modules() -> None:
    """Detach our unloaded modules from their packages, where an import would still find them."""
    for package_name in [name for name in sys.modules if name.startswith(_PACKAGE)]:
        package = sys.modules[package_name]
        for name, value in list(vars(package).items()) if hasattr(package, "__path__") else ():
            if isinstance(value, types.ModuleType) and value.__name__ not in sys.modules:
                delattr(package, name)

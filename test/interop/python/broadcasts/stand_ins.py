"""What stands in for the libraries that the trainers' clients import: those that need a GPU or a cluster."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import MagicMock

from .gloo_ranks import LOOPBACK


class _Blank(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names):
        self.names = names

    def find_spec(self, name, path=None, target=None):
        if any(f"{name}.".startswith(f"{blank}.") for blank in self.names):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


@contextmanager
def importing(folder, bare=(), blank=()):
    """Imports from `folder`. The `bare` packages do not run their __init__.py, and the `blank` ones accept any use."""
    finder = _Blank(blank)
    sys.meta_path.insert(0, finder)
    sys.path.append(folder)
    for name in bare:
        sys.modules.setdefault(name, importlib.util.module_from_spec(importlib.util.find_spec(name)))
    try:
        yield importlib.import_module
    finally:
        sys.meta_path.remove(finder)
        sys.path.remove(folder)


threads = ThreadPoolExecutor()


class RayActor:
    """Runs an object's methods on a thread, as Ray would in another process."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        method = getattr(self.inner, name)
        return types.SimpleNamespace(remote=lambda *args, **keywords: threads.submit(method, *args, **keywords))


ray = MagicMock(get=lambda futures: [future.result() for future in futures])
ray._private.services.get_node_ip_address = lambda: LOOPBACK

"""Execute the user's code file so that an error or a hang at its top level costs only what the file defines."""

import ctypes
import runpy
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ._deadline import Deadline

CODE_FILE_NAME = "kagglekit_user_code.py"
USER_CODE_NAMES = ("networks", "extra", "postprocess")


class CodeValue:
    """The base class of the values that `mounts.user_code` returns, by which `submit` knows that the code has run."""


class _CodeDict(dict[str, Any], CodeValue):
    pass


class _CodeList(list[Any], CodeValue):
    pass


class _CodeFunction(partial[Any], CodeValue):
    pass


def mark_code_value(name: str, value: object) -> object:
    """Return an equivalent `CodeValue` for the argument `name` of `submit`, or `value` if it has another type."""
    if isinstance(value, dict):
        return _CodeDict(value)
    if isinstance(value, list | tuple):
        return _CodeList(value)
    if name == "networks" and callable(value):
        return _CodeList([value])
    if name == "postprocess" and callable(value):
        return _CodeFunction(value)
    return value


@contextmanager
def _allow_imports_from(directory: Path) -> Iterator[None]:
    """Append `directory` to sys.path temporarily. It is last, so that a file such as code.py shadows no library."""
    entry = str(directory.absolute())
    if entry in sys.path:
        yield
        return
    previous_names = set(sys.modules)
    sys.path.append(entry)
    try:
        yield
    finally:
        # The comparison is by identity, because the code may have added an equal entry itself.
        sys.path[:] = [item for item in sys.path if item is not entry]
        # Another bundle may have a different module of the same name.
        for name in set(sys.modules) - previous_names:
            if getattr(sys.modules.get(name), "__dict__", {}).get("__file__") == str(Path(entry, f"{name}.py")):
                del sys.modules[name]


def execute_code(path: Path, names: Sequence[str] = USER_CODE_NAMES) -> dict[str, Any]:
    """Execute a Python file in this thread, and return those of `names` that it defines. Its errors propagate."""
    with _allow_imports_from(path.parent):
        namespace = runpy.run_path(str(path), run_name="kagglekit_user_code")
    # An import such as `from kagglekit import augment` binds one of the names without defining it.
    return {
        name: namespace[name] for name in names if name in namespace and not isinstance(namespace[name], ModuleType)
    }


class CodeExecution:
    """`execute_code`, started in a daemon thread."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._future: Future[dict[str, Any]] = Future()
        # A thread that is blocked in native code cannot restore sys.path, so `_interrupt` must be able to.
        self._import_scope = ExitStack()
        self._import_scope.enter_context(_allow_imports_from(path.parent))
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            with self._import_scope:
                values = execute_code(self.path)
            self._future.set_result(values)
        except BaseException as error:  # The user's code can raise anything, including SystemExit.
            self._future.set_exception(error)

    def wait_for_success(self, deadline: Deadline) -> bool:
        """Return whether the code has finished without an error by `deadline`. It keeps running otherwise."""
        return bool(wait([self._future], deadline.timeout).done) and self._future.exception() is None

    def get_result(self, deadline: Deadline) -> dict[str, Any]:
        """Return what the code defines, or raise its error. At `deadline`, stop it and raise TimeoutError."""
        if not wait([self._future], deadline.timeout).done:
            self._interrupt()
            raise TimeoutError("its top level did not finish within the timeout")
        return self._future.result()

    def _interrupt(self) -> None:
        """Raise SystemExit in the thread, because a busy loop would slow every other thread through the GIL."""
        self._import_scope.close()
        thread_id = ctypes.c_ulong(self._thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(SystemExit))

import sys
import threading

import pytest

from kagglekit._deadline import NO_DEADLINE, Deadline
from kagglekit.kaggle_code import CodeExecution


def test_get_result_raises_the_error_of_the_code(tmp_path):
    (tmp_path / "code.py").write_text("extra = []\nimport absent_package")
    execution = CodeExecution(tmp_path / "code.py")
    assert not execution.wait_for_success(NO_DEADLINE)
    with pytest.raises(ModuleNotFoundError, match="absent_package"):
        execution.get_result(NO_DEADLINE)


def test_get_result_stops_a_busy_loop_at_the_deadline(tmp_path):
    (tmp_path / "code.py").write_text("while True:\n    pass")
    previous_threads = set(threading.enumerate())
    execution = CodeExecution(tmp_path / "code.py")
    (thread,) = set(threading.enumerate()) - previous_threads
    with pytest.raises(TimeoutError):
        execution.get_result(Deadline.after(0.1))
    thread.join(timeout=30)
    assert not thread.is_alive()


def test_get_result_imports_the_module_beside_each_file(tmp_path):
    previous_path = list(sys.path)
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "sibling_module.py").write_text(f"extra = {name!r}")
        (tmp_path / name / "code.py").write_text("from sibling_module import extra")
        assert CodeExecution(tmp_path / name / "code.py").get_result(NO_DEADLINE) == {"extra": name}
        assert sys.path == previous_path


def test_get_result_restores_sys_path_while_the_code_is_blocked(tmp_path):
    previous_path = list(sys.path)
    (tmp_path / "code.py").write_text("import time\ntime.sleep(2)")
    with pytest.raises(TimeoutError):
        CodeExecution(tmp_path / "code.py").get_result(Deadline.after(0.1))
    assert sys.path == previous_path

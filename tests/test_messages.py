import logging
import sys

from kagglekit._messages import create_progress_bar, format_suggestion, logger


def test_logger_writes_only_to_standard_error(capsys):
    logger.info("shown")
    logger.debug("hidden")
    assert tuple(capsys.readouterr()) == ("", "shown\n")


def test_logger_does_not_duplicate_a_root_console_handler(capsys, monkeypatch):
    handler = logging.StreamHandler(sys.stderr)
    handler.setLevel(logging.WARNING)
    handler.setFormatter(logging.Formatter("root: %(message)s"))
    monkeypatch.setattr(logging.root, "handlers", [handler])
    logger.info("first")
    logger.warning("second")
    assert capsys.readouterr().err == "first\nroot: second\n"


def test_create_progress_bar_follows_the_log_level(caplog):
    with create_progress_bar(1, "Test", "row") as progress_bar:
        assert not progress_bar.disable
    with caplog.at_level(logging.WARNING, "kagglekit"):
        assert create_progress_bar(1, "Test", "row").disable


def test_format_suggestion_offers_only_a_close_name():
    assert format_suggestion("n_mel", ["epochs", "n_mels"]) == " Did you mean 'n_mels'?"
    assert format_suggestion("xyz", ["epochs", "n_mels"]) == ""

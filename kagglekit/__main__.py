"""Entry point of `python -m kagglekit`."""

from .cli import run_and_exit

if __name__ == "__main__":
    run_and_exit()

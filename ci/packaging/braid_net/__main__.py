"""Hands the process over to the `braid` command."""

import os
import signal
import sys


def main() -> None:
    # Python ignores these, and the jobs of `braid env` would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(os.path.join(os.path.dirname(__file__), "bin/braid"), ["braid", *sys.argv[1:]])


if __name__ == "__main__":
    main()

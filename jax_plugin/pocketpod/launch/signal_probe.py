"""A process that tells its parent which signals were sent to their whole process group.

The parent writes a signal's number, and reads back whether that signal is pending here too. This
file runs without the rest of the package, and with every signal blocked.
"""

import os
import signal

# A sender that signals processes one by one may not have reached this one yet.
_TIMEOUT_SECONDS = 0.05


def main() -> None:
    while asked := os.read(0, 1):
        os.write(1, b"1" if signal.sigtimedwait(asked, _TIMEOUT_SECONDS) else b"0")
    # The parent has been killed, and has left its temporary folder behind.
    import shutil

    shutil.rmtree(os.environ["SCRATCH"], ignore_errors=True)


if __name__ == "__main__":
    main()

"""The `allhands` command."""

import signal
import sys
import sysconfig

from . import _native


def main() -> int:
    # Python's handler would only run after the command had ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    _native.search_for_nccl_in(sysconfig.get_path("platlib"))
    return _native.main([sys.executable, "-m", "allhands"], sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())

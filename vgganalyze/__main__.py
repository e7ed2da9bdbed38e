"""The program as a process of its own."""

import gc

from vgganalyze.isolation import GC_THRESHOLD, LIBRARIES


def run() -> None:
    # Start-up and a graph make many objects and no garbage, so frequent collections would only
    # cost time: a fifth of `import torch`.
    gc.set_threshold(GC_THRESHOLD)
    from vgganalyze.cli.main import main

    LIBRARIES.is_owned = True
    main()


if __name__ == "__main__":
    run()

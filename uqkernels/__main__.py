"""The command line: `python -m uqkernels demo` and `python -m uqkernels doctor`."""

import argparse
import importlib.util
import sys


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m uqkernels")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="train small real models through the fused ops")
    commands.add_parser("doctor", help="say which backends work here, and check them against the reference")
    if parser.parse_args(arguments).command == "doctor":
        from uqkernels import doctor

        return doctor.main()
    if importlib.util.find_spec("sklearn") is None:
        parser.exit(1, "the demo needs scikit-learn for its data: pip install scikit-learn\n")
    from uqkernels.demo import tour

    tour.main()
    return 0


if __name__ == "__main__":
    sys.exit(main())

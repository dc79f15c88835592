"""The command line: `python -m uqkernels demo` and `python -m uqkernels doctor`."""

import argparse
import importlib.util
import sys
from pathlib import Path


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m uqkernels")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train small real models through the fused ops")
    demo.add_argument(
        "--figure", type=Path, default="uqkernels-demo.png", help="where to save it (default: %(default)s)"
    )
    commands.add_parser("doctor", help="say which backends work here, and check them against the reference")
    options = parser.parse_args(arguments)
    if options.command == "doctor":
        from uqkernels import doctor

        return doctor.main()
    if importlib.util.find_spec("sklearn") is None:
        parser.exit(1, "the demo needs scikit-learn for its data: pip install scikit-learn\n")
    if options.figure.suffix.lower() not in (".png", ".pdf", ".svg"):
        demo.error(f"--figure must end in .png, .pdf or .svg, got {options.figure}")
    if not options.figure.parent.is_dir():
        demo.error(f"--figure is in {options.figure.parent}, which is not a folder")
    from uqkernels.demo import tour

    tour.main(options.figure)
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""python -m accel {demo,doctor}"""

import argparse

from ._cli import demo, doctor


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m accel")
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, module in (("demo", demo), ("doctor", doctor)):
        commands.add_parser(name, help=module.__doc__, description=module.__doc__).set_defaults(run=module.run)
    parser.parse_args().run()


if __name__ == "__main__":
    _main()

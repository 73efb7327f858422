"""`headscope check`."""

import argparse

import headscope
from headscope.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser)
    options.add_stack_option(parser)


def run(args: argparse.Namespace) -> None:
    result = headscope.check(options.load_model(args), stack=args.stack)
    if not result.passed:
        raise ValueError(str(result))
    print(result)

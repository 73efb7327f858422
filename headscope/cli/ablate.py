"""`headscope ablate`."""

import argparse

import headscope
from headscope.cli import options

_PROBE_LENGTH = 25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser)
    options.add_text_options(parser)
    options.add_window_option(parser)
    parser.add_argument("--metric", default="loss", choices=["loss", "accuracy", "kl"], help="(default: loss)")
    parser.add_argument("--mode", default="zero", choices=["zero", "mean"], help="what a head writes (default: zero)")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--heads", nargs="+", metavar="L.H", help="sweep only these, such as 5.1 6.9")
    which.add_argument("--together", nargs="+", metavar="L.H", help="ablate these at once, as one group")
    which.add_argument("--estimate", action="store_true", help="estimate all effects from one backward pass")
    options.add_output_options(parser)


def run(args: argparse.Namespace) -> None:
    from headscope.engine.runner import Runner
    from headscope.models.anatomy import anatomy_of

    texts = options.read_texts(args)
    model = options.load_model(args)
    anatomy = anatomy_of(model)
    if args.metric != "kl" and Runner(anatomy).predicts_masked:
        raise ValueError(f"{anatomy.name} predicts masked tokens, and text has no labels for them; use --metric kl")
    windows = None if texts is None else headscope.Windows(model, texts, args.window)
    settings = {"metric": args.metric, "mode": args.mode}
    if windows is None:  # only the second copy can be predicted
        length = min(headscope.repeated_tokens(model).shape[1] // 2, _PROBE_LENGTH)  # a small model takes fewer
        settings |= {"batch": headscope.repeated_tokens(model, sequences=4, length=length), "at": slice(-length, None)}
    else:
        settings |= {"batch": windows}
    if args.estimate:
        effects = headscope.attribute_heads(model, **settings)
    elif args.together:
        effects = headscope.ablation_sweep(model, groups={" ".join(args.together): args.together}, **settings)
    else:
        effects = headscope.ablation_sweep(model, heads=args.heads, **settings)
    note = windows.summary() if windows else "read on the second copy of repeated random tokens; --text takes your own"
    options.print_result(args, effects, repr(effects) if args.together else effects.table(args.top), note)

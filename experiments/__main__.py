"""`python -m experiments [NAME [FLAGS]]`: one experiment, or all. Each is a module here that has a `main`."""

import importlib
import pkgutil
import sys

import experiments

names = [each.name for each in pkgutil.iter_modules(experiments.__path__) if not each.name.startswith("_")]
chosen, flags = sys.argv[1:2] or names, sys.argv[2:]
if not set(chosen) <= set(names):
    sys.exit(f"There is no experiment {chosen[0]}. Choose from {', '.join(names)}.")
missed = [name for name in chosen if importlib.import_module(f"experiments.{name}").main(flags)]
sys.exit(f"These fell short: {', '.join(missed)}." if missed else 0)

"""The papers' experiments. The public names are listed in __init__.pyi and load on first use.

A study is a row in catalog.py and a module here that defines four names:

    Settings                  a frozen dataclass of `setting(...)` fields, whose defaults are the default preset
    PRESETS                   {"paper": {...}, "tiny": {...}}: the settings that differ from the defaults
    measure(settings, run)    returns {"summary": {name: number}, "curves": {...}}; `run` is a run.Run
    draw(results)             returns {file stem: Figure}, from what results.json holds and nothing else

runner.py does the rest: it checks the settings, guards the folder, seeds torch, and writes the files.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

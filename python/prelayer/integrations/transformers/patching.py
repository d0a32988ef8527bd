"""Opens the first release's pickles of patched models, which name the modules of `prelayer.patching` under this one."""

import sys

from prelayer.patching import angles, classes, columns, media, pairing, rotation, tower

for _module in (angles, classes, columns, media, pairing, rotation, tower):
    sys.modules[f"{__name__}.{_module.__name__.rpartition('.')[2]}"] = _module

"""This module runs the script that the command line names, with the hooks in place."""

import runpy
import sys
from contextlib import closing
from pathlib import Path

_USAGE = "usage: torchrun ... -m dcp_hf.integrations.megatron_lm pretrain_gpt.py [its flags]"


def main() -> None:
    if len(sys.argv) < 2 or not (script := Path(sys.argv[1])).is_file():
        sys.exit(_USAGE)
    del sys.argv[0]
    # As for any script, its folder comes first. That is where a checkout has `megatron`.
    sys.path.insert(0, str(script.resolve().parent))
    from dcp_hf.integrations.megatron_lm.hooks import Hooks

    with closing(Hooks()):
        runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()

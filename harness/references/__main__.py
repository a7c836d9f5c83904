import argparse
import importlib
import shutil
import sys
from pathlib import Path

import torch

from harness.references import CASES, LIBRARIES

parser = argparse.ArgumentParser(description="Writes the reference quantized checkpoints.")
parser.add_argument("out", type=Path)
parser.add_argument("cases", nargs="*", help="all of them by default")
arguments = parser.parse_args()
if unknown := set(arguments.cases) - set(CASES):
    parser.error(f"no such cases: {sorted(unknown)}; choose among {', '.join(CASES)}")

# Last on the path, since these wheels also install top-level packages such as `tests`.
sys.path.append(str(Path(sys.prefix) / "references"))
# ModelOpt spends seconds importing Megatron if it can.
sys.modules["megatron"] = None
# ModelOpt decorates with it, and torch 2.16 has removed it.
vars(torch.jit).setdefault("script", lambda function: function)
torch.set_num_threads(1)
torch.set_grad_enabled(False)

for library, cases in LIBRARIES.items():
    for case in cases:
        if case in (arguments.cases or CASES):
            folder = arguments.out / case
            shutil.rmtree(folder, ignore_errors=True)
            (folder / "checkpoint").mkdir(parents=True)
            write = importlib.import_module(f"harness.references.{library}").WRITERS[case]
            torch.manual_seed(0)
            write(folder)

"""Writes a release's data. `scripts/released` runs this with that release first on the path."""

import json
import re
import shutil
import sys
from pathlib import Path

import dcp_hf
from tests.released import cases, inputs, killed, names


def main(commit, checkout):
    if not Path(dcp_hf.__file__).is_relative_to(checkout):
        sys.exit(f"dcp_hf was imported from {dcp_hf.__file__}, and not from the release.")
    inputs.write_missing()
    release = cases.DATA / commit
    shutil.rmtree(release, ignore_errors=True)
    for case in cases.CASES:
        cases.write(case, release / case, release)
    config = release / "adapter" / "adapter_config.json"
    config.write_bytes(cases.without_machine_path(config.read_bytes()))

    for name, scenario in (killed.SAVES | killed.ADAPTERS | killed.CONVERSIONS).items():
        states = [
            {path: data and cases.without_machine_path(data) for path, data in state.items()}
            for state in killed.record(scenario, checkout / name)
        ]
        killed.write_states(release, name, states)

    found = {
        "families": {each: names.family_names(each) for each in documented_families(checkout)},
        "json": names.json_keys(release, checkout),
    }
    (release / "names.json").write_text(json.dumps(found, indent=1) + "\n")


def documented_families(checkout):
    """Returns the model types in the first column of the manual's table of families."""
    page = (checkout / "docs" / "families.md").read_text()
    table = page.partition("| `model_type` |")[2].partition("\n\n")[0]
    cells = " ".join(row.split("|")[1] for row in table.splitlines()[1:])
    if not (model_types := re.findall(r"`(\w+)`", cells)):
        sys.exit("The release's docs/families.md has no table of model types.")
    return sorted(model_types)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

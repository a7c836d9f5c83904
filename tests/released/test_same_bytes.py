"""Given the same inputs, today's code writes the files that a release wrote, byte for byte."""

import json
import pickle
from fnmatch import fnmatch

import pytest

from tests.released import cases
from tests.support import fp8
from tests.support.block_sums import read_sections
from tests.support.loading import stored
from tests.support.saving import save

# What has changed on purpose since each release. "Formats" in CHANGELOG.md announces all of these.
NEW_FILES = {"c9ec5e5": {"megatron": ["release/run_config.yaml", "ms-swift/*"]}}
NEW_KEYS = {"c9ec5e5": {"dcp_hf_layout.json": ["notes"]}}
SUMS = "model.checksums.json"


def test_partial_blocks_are_encoded_as_the_release_encoded_them(release, tmp_path):
    """A save now leaves such weights if it has a model's config, so this one is given none."""
    save(stored(cases.INPUTS / "wide_llama"), tmp_path, quantize="fp8")
    found, expected = stored(tmp_path), stored(release / "fp8")
    assert found.keys() == expected.keys()
    assert all(fp8.same_bits(found[name], tensor) for name, tensor in expected.items())


@pytest.mark.parametrize("case", [case for case in cases.CASES if case != "fp8"])
def test_a_save_or_conversion_writes_the_bytes_that_the_release_wrote(release, case, tmp_path):
    cases.write(case, tmp_path, release)
    expected = cases.files_in(release / case)
    written = {n: cases.without_machine_path(data) for n, data in cases.files_in(tmp_path).items()}

    layout = cases.CONVERSIONS[case][1].get("to") if case in cases.CONVERSIONS else None
    patterns = NEW_FILES.get(release.name, {}).get(layout, [])
    added = {name for name in written if any(fnmatch(name, each) for each in patterns)}
    assert written.keys() - added == expected.keys()

    if SUMS in expected and (old := json.loads(expected[SUMS]))["version"] == 1:
        # Version 2 has other sums, but of the same headers and tensors.
        sections = read_sections(tmp_path / SUMS)
        found = {file: (header, list(tensors)) for file, (header, tensors) in sections.items()}
        assert found == {f: (e["header"], list(e["tensors"])) for f, e in old["crc32"].items()}
        assert json.loads(written[SUMS])["copied"] == old["copied"]
        del expected[SUMS]
    extended = {n: keys for n, keys in NEW_KEYS.get(release.name, {}).items() if n in expected}
    for name, keys in extended.items():
        old, new = json.loads(expected.pop(name)), json.loads(written[name])
        if added:
            # The layout's record lists the new files too. Only its last entry has a fixed place.
            assert new["files"][-1] == old["files"][-1]
            assert sorted(new.pop("files")) == sorted([*old.pop("files"), *added])
        assert {key: value for key, value in new.items() if key not in keys} == old
    if config := expected.get("adapter_config.json"):
        old, new = json.loads(config), json.loads(written["adapter_config.json"])
        # PEFT supplies the fields, so another version of it adds and removes some.
        if old.pop("peft_version") != new.pop("peft_version"):
            assert [key for key in old.keys() & new.keys() if old[key] != new[key]] == []
            del expected["adapter_config.json"]
    for name in [name for name in expected if name.endswith("/.metadata")]:
        # The bytes of this pickle follow torch's version, and which equal strings are one object.
        assert repr(pickle.loads(written[name])) == repr(pickle.loads(expected.pop(name)))
    assert [name for name, content in expected.items() if written[name] != content] == []

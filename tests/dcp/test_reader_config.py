"""`HFReader(config=...)`: whatever uses the reader sees the overridden config."""

import pickle

import dcp_hf
from tests.support.loading import stored
from tests.support.saving import pretrained, save


def test_a_save_follows_the_config_of_its_source_reader(saved, tmp_path):
    source = saved("llama").path
    for length in (64, 128):
        reader = dcp_hf.HFReader(source, config={"max_position_embeddings": length})
        save(stored(source), tmp_path / str(length), source=pickle.loads(pickle.dumps(reader)))
        assert pretrained(tmp_path / str(length)).config.max_position_embeddings == length


def test_a_conversion_follows_the_config_of_its_reader(saved, tmp_path):
    dcp_hf.convert(dcp_hf.HFReader(saved("llama").path, config={"rms_norm_eps": 0.25}), tmp_path)
    assert pretrained(tmp_path).config.rms_norm_eps == 0.25

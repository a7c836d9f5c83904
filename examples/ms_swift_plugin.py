"""Makes ms-swift load, save and export Megatron models through dcp-hf.

megatron sft --external_plugins examples/ms_swift_plugin.py --model Qwen/Qwen3-30B-A3B ...
"""

from dcp_hf.integrations import mcore_bridge

mcore_bridge.install()

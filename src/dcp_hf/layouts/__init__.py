"""The model's side. Adapters turn a state dict into shards; layouts spell those in HF tensors."""

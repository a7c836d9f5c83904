"""MindFormers' DeepSeek-V3 checkpoints, for training and for inference."""

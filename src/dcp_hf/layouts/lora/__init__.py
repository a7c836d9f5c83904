"""LoRA: a wrapped model's names and factors, and where PEFT's file keeps each of them."""

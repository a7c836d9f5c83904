"""vLLM: each rank's fused tensors, as `load_weights` leaves them."""

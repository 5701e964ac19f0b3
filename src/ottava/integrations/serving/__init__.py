"""`save_pretrained` and `save_fp8`: weights as the forward pass quantizes them, for inference engines."""

"""Models of Hugging Face transformers, on our kernels."""

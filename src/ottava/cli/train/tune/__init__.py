"""`ottava train --model`: fine-tune or pretrain a causal language model of transformers. It starts in `command`."""

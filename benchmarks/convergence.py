"""Trains a small Llama or Qwen3-MoE from scratch, converted or not, and prints its held-out loss.

    python benchmarks/convergence.py llama plain
    python benchmarks/convergence.py qwen3_moe block --quantize-head --seed 1

The text is the source of Python's standard library, in a vocabulary of 8,192. FP32 weights, BF16 autocast.
"""

import argparse
import itertools

import tokenizers
import torch
import transformers

import ottava
from ottava.cli.train.text import Corpus, standard_library
from ottava.kernels.runtime.device import default_device

VOCABULARY, CONTEXT = 8192, 512
SIZES = {"num_hidden_layers": 4, "hidden_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
MODELS = {
    "llama": {"intermediate_size": 1536},
    "qwen3_moe": {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "output_router_logits": True,  # for the loss that balances the experts
    },
}


def corpus(held_out):
    files = standard_library().decode(errors="replace").split("\n\n\n")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(files, VOCABULARY, show_progress=False)
    ids = torch.tensor([token for encoded in tokenizer.encode_batch(files) for token in encoded.ids])
    windows = ids[: len(ids) // CONTEXT * CONTEXT].view(-1, CONTEXT)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))].to(default_device())
    return Corpus(windows[held_out:], windows[:held_out])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("recipe", help='a name that `convert` takes, or "plain" for no conversion')
    parser.add_argument("--quantize-head", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch", type=int, default=16)
    args = parser.parse_args()

    text, device = corpus(16 * args.batch), default_device()
    torch.manual_seed(args.seed)
    settings = SIZES | MODELS[args.model] | {"vocab_size": VOCABULARY, "use_cache": False}
    config = transformers.AutoConfig.for_model(args.model, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).train()
    if args.recipe != "plain":
        ottava.convert(model, args.recipe, quantize_head=args.quantize_head)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, args.steps // 10, args.steps)

    def loss_of(tokens, **options):
        with torch.autocast(device.type, torch.bfloat16):
            return model(input_ids=tokens, labels=tokens, **options).loss

    for tokens in itertools.islice(text.batches(args.batch, args.seed), args.steps):
        loss_of(tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        losses = [loss_of(tokens, output_router_logits=False) for tokens in text.held_out.split(args.batch)]
    print(*vars(args).values(), f"held-out loss {torch.stack(losses).mean().item():.4f}")


if __name__ == "__main__":
    main()

"""Fine-tunes a pretrained language model in BF16 and in FP8, and compares their perplexity on held-out text.

    pip install transformers
    python examples/finetune.py --out tuned    # then: AutoModelForCausalLM.from_pretrained("tuned")

The runs differ only in `ottava.convert`. By default it leaves the first two and last two blocks in BF16, as well as the
output head: with `--ends 0`, SmolLM2's perplexity is 2.4% above BF16's, not 1.0%. Attention is always BF16.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

import ottava
from ottava.common.recipe import Float8BlockScaling, Float8RowwiseScaling
from ottava.pytorch.optimizers import FusedAdam

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RECIPES = {"rowwise": Float8RowwiseScaling(use_power_2_scales=False), "block": Float8BlockScaling()}
Batches = tuple[torch.Tensor, ...]


def batches(tokenizer: PreTrainedTokenizerBase, args: argparse.Namespace) -> tuple[Batches, Batches]:
    """For training, and for the test, which takes the end of the text."""
    text = args.text.read_text(encoding="utf-8") if args.text else "\n".join(dict.fromkeys(topics.values()))
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=DEVICE)
    rows = tokens[: len(tokens) // args.length * args.length].view(-1, args.length)
    trained, tested = args.steps * args.batch, args.test_steps * args.batch
    if len(rows) < trained + tested:
        raise SystemExit(f"the text has {len(rows)} sequences, not {trained + tested}; pass a longer --text")
    order = torch.randperm(len(rows) - tested, generator=torch.Generator().manual_seed(0))
    return rows[order[:trained]].split(args.batch), rows[-tested:].split(args.batch)


@torch.no_grad()
def perplexity(model: PreTrainedModel, test: Batches) -> float:
    model.eval()
    return math.exp(sum(model(tokens, labels=tokens).loss.item() for tokens in test) / len(test))


def finetune(model: PreTrainedModel, train: Batches, lr: float) -> None:
    model.train()
    optimizer = FusedAdam(model.parameters(), lr=lr, master_weights=True)
    for step, tokens in enumerate(train, 1):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            print(f"  step {step}: loss {loss.item():.3f}", flush=True)


def load(name: str | Path) -> PreTrainedModel:
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(DEVICE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="UTF-8 text (default: Python's language reference)")
    parser.add_argument("--recipe", choices=RECIPES, default="block", help="default: %(default)s")
    parser.add_argument("--ends", type=int, default=2, help="blocks at each end to leave in BF16 (default: 2)")
    parser.add_argument("--out", type=Path, help="a folder for the model that was tuned in FP8")
    for flag, default in {"--steps": 30, "--test-steps": 16, "--batch": 2, "--length": 128, "--lr": 1e-4}.items():
        parser.add_argument(flag, type=type(default), default=default, help="default: %(default)s")
    args = parser.parse_args()
    if args.ends < 0:
        parser.error(f"--ends {args.ends} must be at least 0")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    train, test = batches(tokenizer, args)

    model = load(args.model)
    print(f"Before: perplexity {perplexity(model, test):.3f}")
    finetune(model, train, args.lr)
    baseline = perplexity(model, test)
    print(f"BF16: perplexity {baseline:.3f}")

    model = load(args.model)
    depth = model.config.num_hidden_layers
    ends = [f"*.{index}" for index in range(depth) if not args.ends <= index < depth - args.ends]
    print(ottava.convert(model, RECIPES[args.recipe], skip=ends))
    finetune(model, train, args.lr)
    result = perplexity(model, test)
    print(f"FP8 in {depth - len(ends)} of {depth} blocks: perplexity {result:.3f} ({result / baseline - 1:+.2%})")

    if args.out:
        model.save_pretrained(args.out)
        tokenizer.save_pretrained(args.out)
        result = perplexity(load(args.out), test)
        print(f"Saved, and loaded without Ottava: perplexity {result:.3f} ({result / baseline - 1:+.2%})")


if __name__ == "__main__":
    main()

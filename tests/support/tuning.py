"""A tiny model folder, data, and `ottava train --model` on them. Import it only where transformers is installed."""

import contextlib
import io
import json
import os
import random
from unittest import mock

import tokenizers
import torch
import transformers

from ottava.cli import main

SPECIAL = "<s>", "</s>", "<user>", "<assistant>", "<system>"
TEMPLATE = (
    "<s>{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SIZES = {
    "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 272, "max_position_embeddings": 64,
    "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None,
}  # fmt: skip
WIDE = {"hidden_size": 128, "intermediate_size": 128}  # enough to be quantized
WORDS = "le", "café", "est", "prêt", "il", "pleut", "sur", "mon", "cœur"


def tokenizer(template=TEMPLATE):
    """A token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate([*SPECIAL, *alphabet])}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(list(SPECIAL))
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def model_folder(folder, kind="llama", weights=True, **changes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    torch.manual_seed(0)
    saved = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16) if weights else config
    saved.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def sentences(count, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(1, 7))) for _ in range(count)]


def chat(*contents):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]}


def json_lines(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return path


@mock.patch.dict(os.environ, NVTE_ALLOW_NONDETERMINISTIC_ALGO="0")
def run(flags):
    """The exit status, stdout and stderr. Later flags outrank these."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(f"train --json --recipe bf16 --batch 4 --lr 1e-2 {flags}".split())
    return status, out.getvalue(), err.getvalue()


def losses(flags):
    """The held-out loss at first, the loss of each step, and the held-out loss at last. Other ranks give None."""
    status, out, err = run(flags)
    assert status == 0, err
    if not out:
        return None
    (result,) = json.loads(out).values()
    return [result["initial_held_out_loss"], *result["loss"], result["held_out_loss"]]

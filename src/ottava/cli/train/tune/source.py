"""What `--model` names: all that can be known without its weights, and then the model itself."""

import contextlib
import copy
import inspect
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import ottava
from ottava.cli.options import UsageError
from ottava.integrations.transformers import quantized, releases

# Also what transformers cannot load: a folder with such a file must fail, and not start from random weights.
_WEIGHTS = ".safetensors", ".index.json", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx"
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


class ModelSource:
    """A causal language model on the Hub or in a folder. No code of its own is run."""

    def __init__(self, name: str) -> None:
        if releases.too_old():
            raise UsageError(
                f"transformers {transformers.__version__} is too old; install Ottava's [transformers] extra"
            )
        self.name, folder = name, Path(name)
        if folder.exists() and not (folder / "config.json").is_file():
            raise UsageError(f"--model {name} is no folder with a config.json; pass one, or a name on the Hub")
        with self._explained("its config"):
            self.config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            config_file = Path(transformers.utils.cached_file(name, "config.json") or "")
        self._check_causal()
        self.quantization = (getattr(self.config, "quantization_config", None) or {}).get("quant_method")
        if self.quantization not in (None, "fp8", "compressed-tensors"):
            raise self._not_trainable()
        with self._explained("its tokenizer"):
            self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):  # transformers makes one up for a config
            raise UsageError(f"--model {name} has no tokenizer; save one there, with its save_pretrained")
        weights = sorted(path for path in folder.glob("*") if path.name.lower().endswith(_WEIGHTS))
        self.is_random = folder.is_dir() and not weights
        # A folder may move, and its contents may change. The Hub's files lie in a folder named for their commit.
        self.identity = f"CRC {_crc([config_file, *weights]):08x}" if folder.is_dir() else config_file.parent.name
        with self._explained("its config"):
            self.outline = self._build(torch.device("meta"))

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    def load(self, device: torch.device, keeps_codes: bool) -> Any:
        """The model in BF16, but with `keeps_codes` for its weights in block FP8. Random ones are drawn on `device`."""
        if self.is_random:
            return self._build(device)
        with self._explained("its weights"):
            model, notes = AutoModelForCausalLM.from_pretrained(
                self.name, dtype=torch.bfloat16, trust_remote_code=False, output_loading_info=True
            )
        if missing := notes["missing_keys"]:
            raise UsageError(f"--model {self.name} has no weights for {min(missing)}; pass a whole language model")
        model.to(device)
        if self.quantization is not None:
            try:
                quantized.unpack(model.requires_grad_(False), keeps_codes)
            except ValueError as error:
                raise UsageError(f"--model {self.name}: {error}") from error
            if getattr(model, "hf_quantizer", None) is not None:
                raise self._not_trainable()
            model.requires_grad_(not keeps_codes)
        return model

    def _not_trainable(self) -> UsageError:
        return UsageError(f"--model {self.name} is quantized by {self.quantization}; pass one in 16 bits, or in FP8")

    def _build(self, device: torch.device) -> Any:
        with device:
            return AutoModelForCausalLM.from_config(copy.deepcopy(self.config), dtype=torch.bfloat16)

    def _check_causal(self) -> None:
        kind = type(self.config)
        is_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(self.config, "is_decoder", False)
        sees_ahead = is_encoder or not getattr(self.text_config, "is_causal", True)
        if kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or self.config.is_encoder_decoder or sees_ahead:
            raise UsageError(f"--model {self.name} is a {self.config.model_type}; pass a causal language model")

    def has_our_attention(self, recipe: str) -> bool:
        """Whether `convert` takes over the model's attention. This converts `outline`, to see."""
        outline = self.outline
        try:
            return "attention" in ottava.convert(outline, recipe).fused
        except ValueError as error:
            cure = "another model" if recipe == "bf16" else "--recipe bf16 if they are too small"
            raise UsageError(f"--model {self.name} has no linears that Ottava can convert; pass {cure}") from error

    def packs(self, recipe: str) -> bool:
        """Whether documents may share a row. Then only our attention may mix tokens: nothing else knows the bounds."""
        outline = self.outline
        plain = set(getattr(self.text_config, "layer_types", None) or ()) <= _PLAIN_LAYERS
        convolves = any(isinstance(module, torch.nn.Conv1d) for module in outline.modules())
        takes_positions = "position_ids" in inspect.signature(outline.forward).parameters
        return self.has_our_attention(recipe) and plain and takes_positions and not convolves

    @contextlib.contextmanager
    def _explained(self, part: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the Hub, tokenizers and safetensors each have their own kinds
            cause = " ".join(str(error).split())
            raise UsageError(f"--model {self.name}: transformers cannot load {part}. {cause}") from error


def _crc(paths: list[Path]) -> int:
    crc = 0
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(2**24):
                crc = zlib.crc32(block, crc)
    return crc

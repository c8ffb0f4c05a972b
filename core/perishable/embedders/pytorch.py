"""Model loading through sentence-transformers, PyTorch inference, and the export to 8-bit ONNX."""

import logging
import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from huggingface_hub import snapshot_download
from sentence_transformers import CrossEncoder, SentenceTransformer

from perishable.embedders.vectors import Vectors
from perishable.errors import MissingExtraError

BATCH_SIZE = 32
MODEL_FILE_PATTERNS = ["*.json", "*.txt", "model.safetensors"]
CALIBRATION_TEXT = (
    "On 3 May 2021, Dr. Okafor said that the price of a licence in Lisbon rose to $1,250. "
    "Who runs it now? I don't know!"
)


def load_model(source: Any, revision: str | None, is_cross_encoder: bool, device: str | None) -> Any:
    """Return the sentence-transformers model for a hub name or directory. A loaded one is returned as is."""
    if not isinstance(source, str | os.PathLike):
        return source
    model_class = CrossEncoder if is_cross_encoder else SentenceTransformer
    try:
        path = os.fspath(source)
        if revision:  # loading by name would query the hub for optional files, even if the rest are cached
            path = snapshot_download(
                path, revision=revision, allow_patterns=MODEL_FILE_PATTERNS, max_workers=1
            )
        return model_class(path, device=device)
    except OSError as error:
        command = f"hf download {source}" + (f" --revision {revision}" if revision else "")
        raise MissingExtraError(
            f"The model {source} is missing and cannot be downloaded. Run: {command}"
        ) from error


class PooledModel(torch.nn.Module):
    """Outputs one row per input: a cross-encoder's logits, then the token mean of each of `layers`."""

    def __init__(self, transformer: torch.nn.Module, layers: tuple[int, ...], has_logits: bool) -> None:
        super().__init__()
        self.transformer, self.layers, self.has_logits = transformer, layers, has_logits

    def forward(self, input_ids: Any, token_type_ids: Any, attention_mask: Any = None) -> torch.Tensor:
        output = self.transformer(
            input_ids, token_type_ids=token_type_ids, attention_mask=attention_mask, output_hidden_states=True
        )
        mask = (torch.ones_like(input_ids) if attention_mask is None else attention_mask)[..., None]
        means = [(output.hidden_states[layer] * mask).sum(1) / mask.sum(1) for layer in self.layers]
        return torch.cat([output.logits, *means] if self.has_logits else means, dim=1)


class RescaledLinear(torch.nn.Module):
    """Computes the same function as `linear`, from inputs that lose less precision in 8 bits.

    A few input channels and tokens are far larger than the rest, but all share one quantization scale. So
    the first call, which calibrates, moves part of each channel's magnitude into the weights (SmoothQuant).
    """

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = torch.nn.Parameter(linear.weight.T.clone()), linear.bias
        self.channel_scales: torch.Tensor | None = None
        self.scales_tokens = linear.in_features > linear.out_features  # after the feed-forward activation

    @torch.no_grad()
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.channel_scales is None:
            magnitudes = inputs.flatten(0, -2).abs().amax(0).clamp(min=0.1)
            self.channel_scales = (self.weight.abs().amax(1) / magnitudes).sqrt()
            self.weight.div_(self.channel_scales[:, None])
        inputs = inputs * self.channel_scales
        if not self.scales_tokens:
            return inputs @ self.weight + self.bias
        token_scales = inputs.abs().amax(-1, keepdim=True)
        return (inputs / token_scales) @ self.weight * token_scales + self.bias


class PyTorchBackend:
    """Runs a sentence-transformers model on its device."""

    def __init__(self, model: Any, layers: tuple[int, ...], is_cross_encoder: bool, max_tokens: int) -> None:
        self._device, self._is_cross_encoder = model.device, is_cross_encoder
        self._module = PooledModel(model.transformers_model, layers, is_cross_encoder).eval()
        self._tokenizer = deepcopy(model.tokenizer.backend_tokenizer)  # the user's own stays unmodified
        self._tokenizer.enable_truncation(max_tokens)
        self._tokenizer.enable_padding(pad_id=model.tokenizer.pad_token_id)

    @torch.inference_mode()
    def compute_outputs(self, inputs: Sequence[str | tuple[str, str]]) -> Vectors:
        """Return one row per input."""
        outputs = [
            self._module(*self._tokenize(batch)) for batch in batched(inputs, BATCH_SIZE, strict=False)
        ]
        return torch.cat(outputs).float().cpu().numpy()

    def export_onnx(self, directory: Path) -> bool:
        """Write the 8-bit model and its tokenizer to `directory` atomically, and return whether it exists.

        Nothing is written for a model on a GPU, where PyTorch is faster, or to a read-only file system.
        """
        if self._device.type == "cpu":
            # The rename also fails if a concurrent process completes the same export first.
            with suppress(OSError):
                directory.parent.mkdir(parents=True, exist_ok=True)
                with TemporaryDirectory(dir=directory.parent) as temporary_directory:
                    staging_directory = Path(temporary_directory, directory.name)
                    staging_directory.mkdir()
                    self._write_quantized_model(staging_directory)
                    staging_directory.rename(directory)
        return directory.exists()

    def _write_quantized_model(self, directory: Path) -> None:
        from onnxruntime.quantization import quantize_dynamic

        module, text = deepcopy(self._module), CALIBRATION_TEXT
        example = self._tokenize([(text, text) if self._is_cross_encoder else text])[:2]
        if not self._is_cross_encoder:  # cosines need the precision; logits do not, and it takes time
            for name, layer in list(module.named_modules()):
                if isinstance(layer, torch.nn.Linear):
                    module.set_submodule(name, RescaledLinear(layer))
            module(*example)
        float_path, names = directory.with_name("float.onnx"), ["input_ids", "token_type_ids"]
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                module,
                example,
                float_path,
                input_names=names,
                dynamo=False,  # the dynamo exporter gives the same outputs, but takes four times as long
                opset_version=20,
                dynamic_axes={name: {1: "tokens"} for name in names},
            )
        # The quantizer logs to the root logger, which configures logging unless it has a handler already.
        logging.root.addHandler(handler := logging.NullHandler())
        try:
            quantize_dynamic(
                float_path,
                directory / "model.onnx",
                ["MatMul"],
                per_channel=True,
                reduce_range=True,  # otherwise sums overflow on processors that have AVX2 but not VNNI
                use_external_data_format=True,  # memory-mapped on loading
            )
        finally:
            logging.root.removeHandler(handler)
        self._tokenizer.save(str(directory / "tokenizer.json"))

    def _tokenize(self, inputs: Sequence[str | tuple[str, str]]) -> tuple[torch.Tensor, ...]:
        encodings = self._tokenizer.encode_batch(list(inputs))
        return tuple(
            torch.tensor([getattr(encoding, field) for encoding in encodings], device=self._device)
            for field in ("ids", "type_ids", "attention_mask")
        )

"""Inference on an exported model with ONNX Runtime, which does not import PyTorch."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from perishable.embedders.vectors import Vectors


class OnnxBackend:
    """Runs the model that `PyTorchBackend.export_onnx` wrote to `directory`. Thread-safe."""

    def __init__(self, directory: Path) -> None:
        options = onnxruntime.SessionOptions()
        # Inputs run in parallel instead: intra-op threads spin-wait, which is slow on a busy machine.
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(
            directory / "model.onnx", options, ["CPUExecutionProvider"]
        )
        self._input_names = [node.name for node in self._session.get_inputs()]
        self._tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))

    def compute_outputs(self, inputs: Sequence[str | tuple[str, str]]) -> Vectors:
        """Return one row per input. Inputs are not batched: a batch would share one quantization scale."""
        with ThreadPoolExecutor(os.process_cpu_count()) as executor:
            return np.concatenate(list(executor.map(self._run_input, inputs)))

    def _run_input(self, item: str | tuple[str, str]) -> Vectors:
        encoding = self._tokenizer.encode(item) if isinstance(item, str) else self._tokenizer.encode(*item)
        arrays = {"input_ids": [encoding.ids], "token_type_ids": [encoding.type_ids]}
        feed = {name: np.array(arrays[name], np.int64) for name in self._input_names}
        return np.asarray(self._session.run(None, feed)[0])

"""Trains a `Projection` on questions and their relevant documents. Only this module imports torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from perishable.embedders import Embedder
from perishable.errors import InputError, require_extra
from perishable.temporal.encoder import TemporalEncoder, normalize_rows
from perishable.temporal.projection import Projection

with require_extra("temporal"):
    import torch
    from peft import LoraConfig, get_peft_model
    from torch import Tensor, nn
    from torch.nn.functional import cross_entropy, normalize

_MIN_EXAMPLE_COUNT = 50
_HIDDEN_SIZE, _RANK = 64, 8
_STEP_COUNT, _BATCH_SIZE, _LEARNING_RATE = 400, 128, 0.003
_NEGATIVE_COUNT = 200
_TEMPERATURE, _CKA_WEIGHT = 0.02, 0.5
_TRUNCATIONS = (1, 2, 4)  # the whole embedding, its first half and its first quarter


def fit_projection(
    encoder: TemporalEncoder,
    texts: Sequence[str],
    metadata: Sequence[Mapping[str, Any]],
    examples: Sequence[tuple[str, int]],
    embed_documents: Embedder,
    embed_question: Callable[[str], Sequence[float]],
    seed: int = 0,
) -> Projection:
    """Return a projection trained on (question, document index) `examples`. Undated ones are skipped."""
    for question, index in examples:
        if not (isinstance(index, Integral) and 0 <= index < len(texts)):
            raise InputError(
                f"The document of {question!r:.80} is {index!r:.80}. "
                f"Pass its position among the {len(texts)} documents, counting from 0."
            )
    times = encoder.parse_times(metadata)
    periods = np.array([encoder.parse_period(question) for question, _ in examples]).reshape(-1, 2)
    positives = np.array([index for _, index in examples], int)
    dated = np.flatnonzero(~np.isnan(periods[:, 0] + times[positives, 0]))
    if len(dated) < _MIN_EXAMPLE_COUNT:
        raise InputError(
            f"Only {len(dated)} of {len(examples)} questions name a time and have a dated document. "
            f"Training requires {_MIN_EXAMPLE_COUNT} or more; the embeddings also work without it."
        )
    distinct = {text: row for row, text in enumerate(dict.fromkeys(texts))}
    embeddings = np.asarray(embed_documents(list(distinct)))[[distinct[text] for text in texts]]
    question_embeddings = [embed_question(examples[row][0]) for row in dated.tolist()]
    documents = encoder.encode_documents(times, embeddings)
    questions = replace(encoder, projection=None).encode_questions(periods[dated], question_embeddings)
    magnitudes = abs(normalize_rows(encoder.compute_phasors(periods[dated])))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        vectors = torch.tensor(documents).float(), torch.tensor(questions).float()
        objective = _Objective(encoder, *vectors, torch.tensor(positives[dated]))
        return _train_projection(objective, torch.tensor(magnitudes).float())


class _Objective:
    """Holds each question's positive document and its hard negatives under the untrained encoding."""

    def __init__(
        self, encoder: TemporalEncoder, documents: Tensor, questions: Tensor, positives: Tensor
    ) -> None:
        self.width, self._text_weight = 2 * encoder.waves, 1 - encoder.weight
        self._document_times, self._question_times = documents[:, : self.width], questions[:, : self.width]
        start, size = encoder.time_size, documents.shape[1] - encoder.time_size
        prefixes = [slice(start, start + max(size // divisor, 1)) for divisor in _TRUNCATIONS]
        truncations = [(prefix, normalize(documents[:, prefix]).T) for prefix in prefixes]
        candidates, cosines = [], []
        for rows in torch.split(torch.arange(len(questions)), _BATCH_SIZE):
            scores = (questions[rows] @ documents.T).scatter(1, positives[rows, None], torch.inf)
            candidates.append(scores.topk(min(_NEGATIVE_COUNT + 1, len(documents))).indices)
            products = (normalize(questions[rows, prefix]) @ vectors for prefix, vectors in truncations)
            cosines.append(torch.stack([product.gather(1, candidates[-1]) for product in products]))
        self._candidates, self._cosines = torch.cat(candidates), torch.cat(cosines, dim=1)

    def compute_loss(self, batch: Tensor, change: Tensor) -> Tensor:
        """Return the contrastive loss at each truncation, plus 1 - CKA of question and document times."""
        phasors = _to_complex(self._question_times[batch]) * (1 + _to_complex(change))
        projected = torch.view_as_real(phasors).flatten(1)
        times = self._document_times[self._candidates[batch]]
        scores = torch.einsum("qt,qct->qc", projected, times) + self._text_weight * self._cosines[:, batch]
        logits = scores.flatten(0, 1) / _TEMPERATURE
        contrastive = cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long))
        return contrastive + _CKA_WEIGHT * (1 - compute_linear_cka(projected, times[:, 0]))


def _train_projection(objective: _Objective, magnitudes: Tensor) -> Projection:
    hidden = nn.Linear(magnitudes.shape[1], _HIDDEN_SIZE, bias=False)
    output = nn.Linear(_HIDDEN_SIZE, objective.width, bias=False)
    # The frozen network changes nothing, so training starts from the sinusoids and only adapts them.
    nn.init.zeros_(output.weight)
    nn.init.normal_(hidden.weight)
    base: Any = nn.Sequential(hidden, nn.Tanh(), output)
    network = get_peft_model(base, LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules=["0", "2"]))
    optimizer = torch.optim.AdamW(network.parameters(), _LEARNING_RATE)  # it skips the frozen ones
    for _ in range(_STEP_COUNT):
        batch = torch.randint(len(magnitudes), (_BATCH_SIZE,))
        optimizer.zero_grad()
        torch.autograd.backward(objective.compute_loss(batch, network(magnitudes[batch])))
        optimizer.step()
    merged: Any = network.merge_and_unload()
    return Projection(*(merged[layer].weight.detach().double().numpy() for layer in (0, 2)))


def compute_linear_cka(left: Tensor, right: Tensor) -> Tensor:
    """Return the centred kernel alignment, which is 1 for rows equal up to rotation and scale."""
    left, right = left - left.mean(dim=0), right - right.mean(dim=0)
    scale = (left.T @ left).square().sum() * (right.T @ right).square().sum()
    return (left.T @ right).square().sum() / (scale + 1e-20).sqrt()


def _to_complex(pairs: Tensor) -> Tensor:
    return torch.complex(pairs[:, ::2], pairs[:, 1::2])

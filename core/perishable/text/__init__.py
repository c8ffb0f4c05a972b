"""Unstructured text: tokenization, version selection, event time and half-lives."""

from perishable.text.custom import Extractor, Judge, Key, Relation, extractor_from, judge_from
from perishable.text.model import TextModel

__all__ = ["Extractor", "Judge", "Key", "Relation", "TextModel", "extractor_from", "judge_from"]

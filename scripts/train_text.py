"""Train the weights of `perishable.text`, and print their cross-validated figures.

DATA_DIRECTORY holds the training parts of the public data:

    public/train/NAME.jsonl.xz     one corpus per line, with `documents` (id, text, time) and `questions`
                                   (question, asked_at, relevant_ids, outdated_ids); see SEARCH_COUNTS
    documents/train/*.jsonl.xz     one revision of a Markdown document per line: source, time, content
    questions/evergreen-train.csv.gz, questions/recency.csv.gz    for --half-lives only
"""

import argparse
from pathlib import Path

import numpy as np
from training import selection
from training.corpora import read_searches
from training.half_life import fit_half_life_weights
from training.output_cache import cache_model_outputs
from training.revisions import generate_revision_examples
from training.stories import generate_story_examples, generate_swap_examples, read_lines, split_half_life

import perishable.text
from perishable.text import TextModel
from perishable.text.weights import load_weights

EXAMPLE_DIRECTORY = Path(__file__).with_name("data")
WEIGHT_DIRECTORY = Path(perishable.text.__file__).parent
SEARCH_COUNTS = {"hoh": 209, "hoh_passages": 80, "longmemeval_other": 140, "timeqa": 421}


def fit_selection_weights(data_directory):
    """Return the arrays of selection.npz. Each model is installed before the next is fitted on its output."""
    weights, comparator = {}, TextModel(cache_size=1_000_000).comparator
    english, multilingual = comparator.english, comparator.multilingual

    def install_weights(arrays):
        weights.update(
            {
                name: array.astype(np.float16 if array.size > 10_000 else np.float32)
                for name, array in arrays.items()
            }
        )
        load_weights().update({name: weights[name].astype(np.float32) for name in arrays})

    searches = [
        search
        for name, count in SEARCH_COUNTS.items()
        for search in read_searches(data_directory / f"public/train/{name}.jsonl.xz", count)
    ]
    install_weights(selection.fit_relevance_weights(searches, english.models))
    examples = list(generate_swap_examples(EXAMPLE_DIRECTORY / "swaps.txt"))
    for name in ("stories", "diaries", *3 * ["conversations"]):  # chat examples are the scarcest
        examples += generate_story_examples(EXAMPLE_DIRECTORY / f"{name}.txt")
    foreign_examples = examples + 3 * list(generate_story_examples(EXAMPLE_DIRECTORY / "foreign_stories.txt"))
    for path in sorted(data_directory.glob("documents/train/*.jsonl.xz")):
        examples += generate_revision_examples(path)
    install_weights(selection.fit_filter_weights(examples, english))
    examples += selection.generate_search_examples(searches, english)
    install_weights(selection.fit_pair_weights(examples, english))

    install_weights({"multilingual_half_life": np.zeros((385, 10))})  # a placeholder, which `encode` applies
    lines = read_lines(EXAMPLE_DIRECTORY / "facts.txt") + read_lines(EXAMPLE_DIRECTORY / "half_lives.txt")
    texts = [split_half_life(text)[1] for line in lines for text in line]
    texts += sorted(
        {text for example in foreign_examples if example.source == "stories" for text in example[:2]}
    )
    install_weights(selection.fit_multilingual_half_life(texts, english.models, multilingual.models))
    install_weights(selection.fit_filter_weights(foreign_examples, multilingual))
    install_weights(selection.fit_pair_weights(foreign_examples, multilingual))
    return weights


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--cache", type=Path, help="An SQLite file that keeps model outputs between runs.")
    parser.add_argument(
        "--half-lives",
        action="store_true",
        help="Also refit the half-life model. Saved note rates stop applying.",
    )
    arguments = parser.parse_args()
    if arguments.cache:
        cache_model_outputs(arguments.cache)
    if arguments.half_lives:
        weights = fit_half_life_weights(EXAMPLE_DIRECTORY, arguments.data_directory / "questions")
        np.savez_compressed(WEIGHT_DIRECTORY / "half_life.npz", **weights)
        load_weights.cache_clear()
    np.savez_compressed(WEIGHT_DIRECTORY / "selection.npz", **fit_selection_weights(arguments.data_directory))


if __name__ == "__main__":
    main()

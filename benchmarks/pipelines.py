"""Prints what `pipeline` returns for a set of calls. Run it for samewise and for transformers 4, and compare."""

import argparse
import importlib
import json
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["samewise", "transformers"])
    parser.add_argument("english", type=Path, help="news text, a sentence on each line")
    arguments = parser.parse_args()
    lines = arguments.english.read_text(encoding="utf-8").splitlines()
    article, greedy = " ".join(lines[:12]), {"do_sample": False, "num_beams": 1}
    calls = {
        ("translation_en_to_de", "google-t5/t5-small"): [
            (lines[0], {}),
            (lines[1:4], greedy),
            (lines[4:6], {"num_return_sequences": 2}),
            ((line for line in lines[6:8]), {"max_new_tokens": 12, "clean_up_tokenization_spaces": True}),
        ],
        ("summarization", "google-t5/t5-small"): [
            (article, {}),
            (" ".join(lines[:40]), {"truncation": True, "min_length": 5, "max_new_tokens": 30}),
        ],
        ("text2text-generation", "google-t5/t5-small"): [
            ([f"translate English to French: {line}" for line in lines[:3]], {})
        ],
        ("summarization", "facebook/bart-large-cnn"): [
            (article, {}),
            ([article], {"max_length": 40, "min_length": 10, **greedy}),
        ],
        ("text-generation", "distilbert/distilgpt2"): [
            (lines[0], greedy),
            (lines[1:3], {"max_new_tokens": 20, "return_full_text": False, **greedy}),
            (lines[3], {"do_sample": False, "num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 15}),
        ],
    }
    for (task, model), each in calls.items():
        pipe = importlib.import_module(arguments.library).pipeline(task, model=model)
        for inputs, keywords in each:
            print(task, model, keywords, json.dumps(list(pipe(inputs, **keywords))), flush=True)


if __name__ == "__main__":
    main()

"""Times a `choice` among a million labels against one among ten: the first call, a later call, and a step."""

import argparse
import random
import statistics
import time
from itertools import pairwise

from samewise import LLM

_PROMPTS = [f"Which place is number {number} on the list?" for number in range(8)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--labels", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    # With drafts several tokens come from one step, and the gap between two would not be a step's time.
    llm, draw = LLM(arguments.model, enable_prefix_caching=False, enable_speculation=False), random.Random(0)
    words = sorted(word for piece in llm.get_tokenizer().get_vocab() if (word := piece.lstrip("▁Ġ")).isalpha())
    words = [word.title() for word in words if word.isascii()]
    many = [" ".join(draw.choices(words, k=draw.randint(1, 4))) for _ in range(arguments.labels)]

    def run(labels: list[str]) -> tuple[float, float]:
        """The seconds before the engine starts, and those of a step. One beam keeps the steps' rows the same."""
        start = time.monotonic()
        results = [llm.generate(prompt, structured_outputs={"choice": labels})[0] for prompt in _PROMPTS]
        gaps = [b - a for result in results for a, b in pairwise(result.metrics.token_times)]
        return results[0].metrics.arrival_time - start, statistics.median(gaps)

    print(f"The first call starts after {run(many)[0]:.1f} s")
    rounds = [(*run(many), run(many[:10])[1]) for _ in range(arguments.rounds)]
    ratios = [step / few for _, step, few in rounds]
    print(f"A later call starts after {statistics.median(start for start, _, _ in rounds):.2f} s")
    print(
        f"A step takes {statistics.median(ratios):.2f} of one with ten labels ({min(ratios):.2f} to {max(ratios):.2f})"
    )


if __name__ == "__main__":
    main()

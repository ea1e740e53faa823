"""The columns that a job adds to each row."""

from typing import NamedTuple

from samewise.batch.config import BatchConfig
from samewise.batch.table import find_column
from samewise.batch.tasks import Answer
from samewise.errors import InputError, brief

MOST_TEXTS = 256

_DEFAULT = BatchConfig.output_column


class Column(NamedTuple):
    name: str
    holds: str
    """text, score, logprob, finish_reason or error."""
    rank: int = 0
    """Of the sequence that it is about, from 0."""

    @property
    def is_number(self) -> bool:
        return self.holds in ("score", "logprob")

    def value(self, answer: Answer, error: str | None) -> str | float | None:
        each: dict[str, list[str | None] | list[float]] = {
            "text": [answer.text, *answer.other_texts],
            "score": answer.scores,
            "logprob": answer.logprobs,
            "finish_reason": [answer.finish_reason],
            "error": [error],
        }
        values = each[self.holds]
        return values[self.rank] if self.rank < len(values) else None


def new_columns(taken: list[str], config: BatchConfig, num_texts: int) -> list[Column]:
    """A second pass over an output finds some names taken, so with an --output-column of its own it extends that."""
    if num_texts > 1 and (config.split or config.target_column):
        raise InputError("-n gives whole texts, so it goes with neither --split nor --target-column. Leave one out.")
    if num_texts > MOST_TEXTS:
        raise InputError(f"-n is {num_texts}, and a row has room for {MOST_TEXTS} texts. Use an OpenAI batch file.")
    kinds = ["score", "logprob"] if config.target_column else ["text", *(["score", "logprob"] if config.scores else ())]
    planned = [(kind, rank) for rank in range(num_texts) for kind in kinds]
    planned += [("error", 0)] if config.target_column else [("finish_reason", 0), ("error", 0)]
    own = config.output_column
    extends = config.target_column or any(find_column(kind, taken) for kind, _ in planned if kind != "text")
    prefix = f"{own}_" if own != _DEFAULT and extends else ""
    columns = [
        Column((own if kind == "text" else prefix + kind) + (f"_{rank + 1}" if rank else ""), kind, rank)
        for kind, rank in planned
    ]
    names = [column.name for column in columns]
    for index, name in enumerate(names):
        if find_column(name, taken + names[index + 1 :]):
            raise InputError(f"There is a column {brief(name)} already. Choose another name with --output-column.")
    return columns

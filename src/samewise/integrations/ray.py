"""Ray Data: a stage for `map_batches`, and `samewise batch --ray`, which is built on the same."""

import logging
import os
import pickle
import secrets
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from samewise.batch.columns import Column, new_columns
from samewise.batch.config import BatchConfig
from samewise.batch.fields import column_of
from samewise.batch.table import find_column
from samewise.batch.tasks import Answer, Task, TaskBuilder
from samewise.batch.worker import BatchWorker
from samewise.errors import InputError, LoadError, SamewiseError, brief, first_line
from samewise.integrations.local_ray import private_cluster
from samewise.settings.fields import read_values
from samewise.settings.kinds import pop_options, to_python

if TYPE_CHECKING:
    from samewise.batch.job import BatchJob
    from samewise.batch.run import Answering, Starting

__all__ = ["Generate"]

_DATASET_ROWS = 1 << 16  # Bounds the driver's memory. The engines load again for each so many rows.
_MOST_BATCH_ROWS = 512
_MOST_CPUS = 8
_PATHS = ("adapter", "tokenizer", "chat_template", "generation_config")


def _sized(options: Mapping[str, Any]) -> dict[str, Any]:
    """To what Ray has given this actor."""
    import ray

    if not ray.is_initialized() or not (context := ray.get_runtime_context()).get_actor_id():
        return dict(options)
    given = context.get_assigned_resources()
    sized = {"threads": max(1, int(given.get("CPU", 1))), **({"device": "cuda"} if given.get("GPU") else {})}
    return {**sized, **options}


class Generate:
    """A class for `Dataset.map_batches`. Each actor holds one engine, and adds the columns of `samewise batch`.

    `options` are those of `LLM`, and `column`, `template`, `split`, `chat`, `output_column` and the like.
    With a `seed` among the `settings`, a sampled row's draws follow from it and the integer in `position_column`.
    """

    def __init__(
        self, model: str, settings: Mapping[str, Any] | None = None, position_column: str | None = None, **options: Any
    ) -> None:
        self._config, self._position_column = pop_options(BatchConfig, options), position_column
        values = read_values(settings or {})
        self._num_texts = values.get("n", 1)
        self._tasks = TaskBuilder(self._config, self._num_texts)
        if (seed := values.pop("seed", -1)) != -1 and position_column is None:
            raise InputError("A seed needs position_column, since Ray's batches do not say which rows they hold.")
        self._worker = BatchWorker(model, _sized(options), values)
        self._seed, self._rows = secrets.randbits(48) if seed == -1 else seed, 0

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        columns = {name: batch[name] for name in batch}
        for name in (*self._tasks.columns, *filter(None, [self._position_column])):
            if not (column_of if name in self._tasks.columns else find_column)(name, columns):
                raise InputError(f"The dataset has no column {brief(name)}. Its columns: {', '.join(columns)}.")
        added = new_columns(list(columns), self._config, self._num_texts)
        rows = [dict(zip(columns, map(to_python, cells), strict=True)) for cells in zip(*columns.values(), strict=True)]
        first, self._rows = self._rows, self._rows + len(rows)
        key = self._position_column and find_column(self._position_column, columns)
        if key and not all(isinstance(row[key], int) for row in rows):
            raise InputError(f"The position_column {brief(key)} must hold an integer in every row.")
        tasks = (self._tasks.task(row[key] if key else i, row) for i, row in enumerate(rows, first))
        answers = list(self._worker.answers(tasks, self._seed))
        return columns | {column.name: _as_array(column, answers) for column in added}


def _as_array(column: Column, answers: list[Answer]) -> Any:
    """With empty texts and NaN in place of nulls, so that every block has the same types."""
    values = [column.value(answer, answer.error) for answer in answers]
    return np.array(values, float) if column.is_number else np.array([value or "" for value in values], object)


class _AnswerStage:
    """The stage of `samewise batch`. Its rows are whole tasks, and its errors come back as values."""

    def __init__(self, revision: str, model: str, options: Mapping[str, Any], *others: Any) -> None:
        self._worker: BatchWorker | SamewiseError
        try:
            self._worker = BatchWorker(model, _sized(options), *others)
            if self._worker.revision != revision:
                raise LoadError(f"{model} is not the same on every node. Copy it again, or pin it with --revision.")
        except SamewiseError as error:
            self._worker = error

    def __call__(self, batch: Mapping[str, Any], seed: int) -> dict[str, Any]:
        tasks = [pickle.loads(task) for task in batch["task"]]
        answers = [self._worker] if isinstance(self._worker, SamewiseError) else self._worker.answers(tasks, seed)
        return {"answer": np.array([pickle.dumps(answer) for answer in answers], object)}


def on_cluster(address: str, cpus: int | None) -> "Starting":
    if not find_spec("ray"):
        raise InputError('--ray needs Ray. Install the ray extra: pip install "samewise[ray]"')
    return partial(_on_cluster, address, cpus)


@contextmanager
def _on_cluster(address: str, cpus: int | None, job: "BatchJob") -> Iterator["Answering"]:
    options = {name: _absolute(value) if name in _PATHS else value for name, value in job.options.items()}
    arguments = (job.revision, _absolute(job.model), options, job.settings, job.config.served_model_name or job.model)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with private_cluster() if address == "local" else nullcontext():
        import ray  # Only now, since it reads some of its variables at once.

        _connect(address)
        try:
            actors, resources = _share_out(cpus, uses_gpus=job.options.get("device", "").startswith("cuda"))
            yield partial(_answers, actors, resources, arguments)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise SamewiseError(
                f"Ray failed ({first_line(cause)}). Is samewise on every node? The same command goes on."
            ) from error
        finally:
            ray.shutdown()


def _absolute(name: str) -> str:
    """An actor has another folder and home than the driver."""
    path = os.path.expanduser(name)  # noqa: PTH111 (pathlib raises on long names)
    return os.path.abspath(path) if os.path.exists(path) else name  # noqa: PTH100, PTH110


def _connect(address: str) -> None:
    import ray.data

    local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"} if address == "local" else {}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot reach Ray at {brief(address)} ({first_line(error)}). Check the address.") from error
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)


def _share_out(cpus: int | None, *, uses_gpus: bool) -> tuple[int, dict[str, int]]:
    """How many actors the cluster has room for, and what each takes."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    rooms = [(int(node.get("CPU", 0)), int(node.get("GPU", 0)) if uses_gpus else 1) for node in nodes]
    cpus = cpus or min([_MOST_CPUS, *(max(cores // cards, 1) for cores, cards in rooms if cores and cards)])
    actors = sum(min(cores // cpus, cards if uses_gpus else cores) for cores, cards in rooms)
    if not actors:
        raise InputError(
            f"No node of the cluster has {cpus} CPUs{' and a GPU' * uses_gpus}. Lower --ray-cpus, or add one."
        )
    return actors, {"num_cpus": cpus, "num_gpus": int(uses_gpus)}


def _answers(
    actors: int, resources: dict[str, int], arguments: tuple[Any, ...], tasks: Iterable[Task], seed: int
) -> Generator[Answer, None, None]:
    import ray

    remaining = iter(tasks)
    while rows := [{"task": pickle.dumps(task)} for task in islice(remaining, _DATASET_ROWS)]:
        blocks = min(len(rows), max(4 * actors, -(-len(rows) // _MOST_BATCH_ROWS)))
        dataset = ray.data.from_items(rows, override_num_blocks=blocks).map_batches(
            _AnswerStage,
            fn_args=(seed,),
            fn_constructor_args=arguments,
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(size=min(actors, blocks)),
            **resources,
        )
        for batch in dataset.iter_batches(batch_size=None):
            for answer in map(pickle.loads, batch["answer"]):
                if isinstance(answer, SamewiseError):
                    raise answer
                yield answer

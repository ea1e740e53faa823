"""Takes the place of a model's `generate`, and hands back the calls that samewise cannot answer."""

import inspect
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, Self

from transformers import GenerationMixin
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

from samewise.errors import InputError, NoticeLog, brief
from samewise.integrations.transformers.generation import generate
from samewise.integrations.transformers.live_model import LiveModel
from samewise.integrations.transformers.obstacles import ObstacleError
from samewise.integrations.transformers.speech import generate_speech
from samewise.settings.kinds import fields_of
from samewise.settings.options import OPTIONS, RunOptions, read_options

# The model says where it runs, and each call what it means.
_OWN_OPTIONS = {"max_model_len", *(option.name for option in fields_of(RunOptions))} - {"backend", "device", "seed"}
# Each `generate` that samewise knows, and what answers in its place.
_ANSWERS: dict[object, Callable[[LiveModel, dict[str, Any]], Any]] = {
    GenerationMixin.generate: generate,
    WhisperGenerationMixin.generate: generate_speech,
}


def attach(model: Any, tokenizer: Any = None, **options: Any) -> "Attachment":
    """Until `detach`, or the end of a `with`, samewise answers `model.generate`. The model may be PEFT's.

    `tokenizer` serves `stop_strings` in calls that give none. `options` are those of `LLM` that say how the model runs.
    """
    modules = model.modules() if callable(getattr(model, "modules", None)) else ()
    # PEFT, torch.compile and DDP all leave the generating to the model inside.
    if (inner := next((each for each in modules if isinstance(each, GenerationMixin)), None)) is None:
        raise InputError(
            f"attach takes a loaded transformers model that can generate, not {brief(model)}. "
            "Of a pipeline or a trainer, give its .model; for a name, use samewise.LLM."
        )
    if foreign := [name for name in options if name in OPTIONS and name not in _OWN_OPTIONS]:
        raise InputError(f"attach does not take {foreign[0]}: the model and each call decide that. Leave it out.")
    read_options(options)
    return Attachment(inner, tokenizer, options)


class Attachment:
    """What `attach` returns. It need not be kept."""

    def __init__(self, model: Any, tokenizer: Any, options: dict[str, Any]) -> None:
        self._model, self._replaced = model, vars(model).get("generate")
        self._generate = model.generate = _AttachedGenerate(model, tokenizer, options)

    def detach(self) -> None:
        """Gives the model its own `generate` back, and frees the engine once its calls have ended."""
        self._generate.live = None
        if vars(self._model).get("generate") is self._generate:
            del self._model.generate
            if self._replaced:
                self._model.generate = self._replaced

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()


class _AttachedGenerate:
    def __init__(self, model: Any, tokenizer: Any, options: dict[str, Any]) -> None:
        original = model.generate
        while isinstance(original, _AttachedGenerate):
            original = original._original
        update_wrapper(self, original, updated=())
        self._model, self._tokenizer, self._notices = model, tokenizer, NoticeLog()
        self._original: Callable[..., Any] = original
        self.live: LiveModel | None = LiveModel(model, options, self._notices)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self._tokenizer is not None:
            keywords.setdefault("tokenizer", self._tokenizer)
        original = partial(self._original, *arguments, **keywords)
        if not (live := self.live):
            return original()
        try:
            if not (answer := _ANSWERS.get(getattr(self._original, "__func__", None))):
                raise ObstacleError("the model has a generate of its own")
            names = list(inspect.signature(self._original).parameters) if arguments else []
            return answer(live, dict(**dict(zip(names, arguments, strict=False)), **keywords))
        except ObstacleError as obstacle:
            self._notices.log([f"samewise leaves generate to transformers, since {str(obstacle).rstrip('.')}."])
        return original()

    def __reduce__(self) -> tuple[Any, ...]:
        """As a bound method does, so that a copy or a pickle of the model is a plain one."""
        return getattr, (self._model, "generate")

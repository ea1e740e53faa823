"""The tokens that steer Whisper, as its generation_config.json lists them, and the prompt that they make."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from samewise.errors import InputError, LoadError, brief, suggestion
from samewise.frontend.model_spec import ModelSpec
from samewise.settings.resolve import ResolvedParams
from samewise.tokenization.spoken_languages import CODES, NAMES, code_of

_FILE = "generation_config.json"
_Id = Annotated[int, Field(ge=0)]


class _Listed(BaseModel):
    is_multilingual: bool = True
    lang_to_id: dict[str, _Id] = {}
    task_to_id: dict[str, _Id] = {}
    no_timestamps_token_id: Annotated[int, Field(ge=1)] | None = None
    prev_sot_token_id: _Id | None = None
    forced_decoder_ids: list[tuple[int, _Id | None]] | None = None
    alignment_heads: Annotated[list[tuple[_Id, _Id]], Field(max_length=1024)] = []


class Opening(NamedTuple):
    """What every window's text follows: the start token, the language, the task, and perhaps "no timestamps"."""

    token_ids: list[int]
    languages: list[int]
    """Those to detect the second token among. Empty if it is known."""
    reads_timestamps: bool
    """Whether any that the model writes, asked or not, cut its text into segments."""


class SpecialTokens:
    """An old fine-tune lists none. The tokenizer then gives those that a setting needs, and no others are used."""

    def __init__(self, spec: ModelSpec) -> None:
        self._name, self._listed = spec.name, _read(spec)
        listed, id_of = self._listed, spec.tokenizer.id_of
        spelt = {code: found for code in NAMES if (found := id_of(f"<|{code}|>")) is not None}
        self.languages = {code_of(name): number for name, number in listed.lang_to_id.items()} or spelt
        tasks = {task: id_of(f"<|{task}|>") for task in ("transcribe", "translate")}
        self._tasks: Mapping[str, int | None] = listed.task_to_id or tasks
        self.no_timestamps = listed.no_timestamps_token_id or id_of("<|notimestamps|>")
        self.earlier_text = listed.prev_sot_token_id or id_of("<|startofprev|>")
        self.alignment_heads, vocab_size = listed.alignment_heads, spec.dims.vocab_size
        self.first_timestamp = self.no_timestamps + 1 if self.no_timestamps else vocab_size
        forced = (token for _, token in listed.forced_decoder_ids or ())
        tokens = [*self.languages.values(), *self._tasks.values(), *forced, self.no_timestamps, self.earlier_text]
        if (highest := max(filter(None, tokens), default=0)) >= vocab_size:
            raise LoadError(f"The {_FILE} of {spec.name} names the token {highest}, which the model lacks. Mend it.")
        layers = spec.dims.kv_layers
        if any(layer >= len(layers) or head >= layers[layer].heads for layer, head in self.alignment_heads):
            self.alignment_heads = []  # A distilled model may have kept its teacher's.
        self._has_timestamps = self.first_timestamp < vocab_size

    def language_in(self, opening: list[int]) -> str | None:
        if not self._listed.is_multilingual:
            return "en"
        return next((code for code, token in self.languages.items() if token in opening), None)

    def opening(self, params: ResolvedParams, *, has_timestamps: bool) -> Opening:
        if (
            start := params.bos_token_id if params.decoder_start_token_id is None else params.decoder_start_token_id
        ) is None:
            raise InputError(f"{self._name} names no token to start its decoder. Give decoder_start_token_id.")
        if has_timestamps and not self._has_timestamps:
            raise InputError(
                f"{self._name} has no tokens for timestamps. Transcribe one window at a time, without them."
            )
        language, task = self._language_and_task(params)
        is_steered = bool(language or task)
        steering = [language] if is_steered else self._forced() or [None]
        if is_steered and (token := task or self._tasks.get("transcribe")):
            steering.append(token)
        is_needed = is_steered or has_timestamps
        may_detect = self._listed.is_multilingual and (self._listed.lang_to_id or is_needed)
        languages = sorted(self.languages.values()) if steering[0] is None and may_detect else []
        ids = [start, *languages[:1], *(token for token in steering if token is not None)]
        knows_timestamps = bool(self._listed.no_timestamps_token_id or is_needed)
        if ids[-1] == self.no_timestamps and has_timestamps:
            ids.pop()
        elif self.no_timestamps and ids[-1] != self.no_timestamps and knows_timestamps and not has_timestamps:
            ids.append(self.no_timestamps)
        return Opening(ids, languages, knows_timestamps)

    def _forced(self) -> list[int | None]:
        """The file's own opening, for a request that names neither a language nor a task. None is to be detected."""
        forced = self._listed.forced_decoder_ids or []
        if forced and forced[0][0] != 1:
            return []
        if [place for place, _ in forced] != list(range(1, len(forced) + 1)):
            raise InputError(f"The forced_decoder_ids of {self._name} skip a position. Give language or task.")
        return [token for _, token in forced]

    def _language_and_task(self, params: ResolvedParams) -> tuple[int | None, int | None]:
        code = params.language and code_of(params.language)
        if not self._listed.is_multilingual:
            for name, is_other in (("language", code not in (None, "en")), ("task", params.task == "translate")):
                if is_other:
                    raise InputError(
                        f"{self._name} only transcribes English, but there is {params.cite(name)}. "
                        "Leave that out, or use a multilingual model."
                    )
            return None, None
        if code is not None and code not in self.languages:
            known = [name for name, its_code in CODES.items() if its_code in self.languages]
            hint = suggestion(code, known) or suggestion(code.partition("-")[0], self.languages, cutoff=1)
            raise InputError(
                f"{self._name} does not know the language {brief(params.language)}.{hint} "
                f"Leave it out to have it detected, or give one of {', '.join(sorted(self.languages))}."
            )
        if params.task and not self._tasks.get(params.task):
            raise InputError(f"{self._name} has no token for {params.cite('task')}. Leave that out.")
        return self.languages.get(code or ""), self._tasks.get(params.task or "")


def _read(spec: ModelSpec) -> _Listed:
    content: Mapping[str, Any] = spec.checkpoint.files.read_json(_FILE) or {}
    if content.get("forced_decoder_ids") is None:
        content = {**content, "forced_decoder_ids": spec.checkpoint.config.get("forced_decoder_ids")}
    try:
        return _Listed.model_validate({key: value for key, value in content.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        raise LoadError(
            f"The {problem['loc'][0]} in the {_FILE} of {spec.name} cannot be used ({problem['msg']}). Mend that file."
        ) from error

"""The callables that `pipeline` returns for text. Their arguments and results are transformers 4's."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from itertools import islice
from typing import Any, TypeVar

from samewise.decoding.callbacks import CALLBACK_NAMES
from samewise.errors import InputError, NoticeLog, brief
from samewise.inputs import TextPrompt
from samewise.llm import LLM
from samewise.outputs import CompletionOutput, RequestOutput, Transcription
from samewise.settings.fields import read_values
from samewise.settings.kinds import integer, one_of
from samewise.settings.layers import values_of
from samewise.settings.resolve import beneath
from samewise.settings.transformers_keywords import asks_truncation, spelt_out, truncation_length
from samewise.tokenization.tokenizer import clean_up

Records = list[dict[str, Any]]
Result = TypeVar("Result", RequestOutput, Transcription)

_READ_AHEAD = 256  # Of an iterator.


@dataclass(frozen=True)
class _Style:
    """The keywords that are not settings."""

    batch_size: int | None = None
    num_workers: int | None = None
    padding: Any = None
    tokenizer: Any = None
    truncation: Any = None
    handle_long_generation: str | None = None
    prefix: str | None = None
    stop_sequence: str | None = None
    add_special_tokens: bool | None = None
    continue_final_message: bool | None = None
    clean_up_tokenization_spaces: bool | None = None
    return_full_text: bool | None = None
    return_text: bool | None = None
    return_tensors: bool | None = None
    logits_processor: Any = None
    prefix_allowed_tokens_fn: Any = None
    stopping_criteria: Any = None


def read_keywords(keywords: Mapping[str, Any]) -> tuple[_Style, dict[str, Any]]:
    settings = dict(keywords)
    style = _Style(**{field.name: settings.pop(field.name, None) for field in fields(_Style)})
    if style.batch_size is not None:
        integer(1).parse("batch_size", style.batch_size)
    return style, read_values(spelt_out(settings))


class Pipeline(ABC):
    def __init__(self, task: str, llm: LLM, defaults: Mapping[str, Any]) -> None:
        self.task, self.llm, self.tokenizer = task, llm, llm.get_tokenizer()
        self._defaults, self._notices = defaults, NoticeLog()

    @abstractmethod
    def __call__(self, inputs: Any, **keywords: Any) -> Any: ...

    def _report(self, results: list[Result]) -> list[Result]:
        """A pipeline's results have no room for notices. What is inherited, also from its own defaults, is expected."""
        notices = (notice for result in results for notice in result.notices)
        self._notices.log(notice for notice in notices if notice.code not in ("inherited", "override_no_effect"))
        return results


class TextPipeline(Pipeline):
    def __call__(self, inputs: Any, **keywords: Any) -> Any:
        """A text gives a list of results, a list gives a list, and any other iterable an iterator that reads ahead."""
        own = {name: value for name, value in self._defaults.items() if name in vars(_Style())}
        style, settings = read_keywords(own | keywords)
        settings = beneath(read_keywords(self._defaults)[1], settings)
        settings |= self._translated(style, settings)
        if self._is_one(inputs):
            return self._run([inputs], style, settings)[0]
        if isinstance(inputs, list | tuple):
            return self._gathered(self._run(list(inputs), style, settings))
        if isinstance(inputs, Mapping | bytes) or not (isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")):
            raise InputError(f"The input is {brief(inputs)}, but must be a text, or a list or an iterator of texts.")
        return self._lazily(iter(inputs), style, settings)

    def _lazily(self, inputs: Iterator[Any], style: _Style, settings: dict[str, Any]) -> Iterator[Records]:
        while some := list(islice(inputs, style.batch_size or _READ_AHEAD)):
            yield from self._run(some, style, settings)

    def _translated(self, style: _Style, given: dict[str, Any]) -> dict[str, Any]:
        settings: dict[str, Any] = {"stop": [style.stop_sequence]} if style.stop_sequence else {}
        settings |= {name: getattr(style, name) for name in CALLBACK_NAMES}
        if asks_truncation(style.truncation):
            info = self.llm.model_info
            settings["truncate_prompt_tokens"] = truncation_length(self.tokenizer.model_max_length, info.max_model_len)
            # For a decoder alone, transformers gives max_length to the tokenizer too.
            if not info.is_encoder_decoder and given.keys() >= {"max_length", "max_tokens"}:
                settings["truncate_prompt_tokens"] = given["max_length"]
        if style.handle_long_generation:
            one_of("hole").parse("handle_long_generation", style.handle_long_generation)
            settings |= {"truncate_prompt_tokens": -1, "truncation_side": "left"}
        return settings

    def _prompt(self, text: Any, style: _Style) -> TextPrompt:
        if not isinstance(text, str):
            raise InputError(f"An input is {brief(text)}, but must be a text.")
        if not ((text := (style.prefix or "") + text) or self.tokenizer.encode(text)):
            text = self.tokenizer.special_tokens_map.get("bos_token", "")
        return {"prompt": text, "add_special_tokens": style.add_special_tokens is not False}

    def _decode(self, result: RequestOutput, token_ids: list[int], *, cleans_up: bool) -> str:
        known = [token for token in token_ids if self.tokenizer.piece(token) is not None]
        text = self.tokenizer.join(known, values_of(result.settings).skip_special_tokens)
        return clean_up(text) if cleans_up else text

    def _is_one(self, inputs: Any) -> bool:
        return isinstance(inputs, str)

    def _gathered(self, records: list[Records]) -> Any:
        return records

    @abstractmethod
    def _run(self, inputs: list[Any], style: _Style, settings: dict[str, Any]) -> list[Records]: ...


class TextToText(TextPipeline):
    def __init__(self, task: str, llm: LLM, defaults: Mapping[str, Any], key: str) -> None:
        super().__init__(task, llm, defaults)
        self._key = key

    def _gathered(self, records: list[Records]) -> Any:
        return [each[0] for each in records] if all(len(each) == 1 for each in records) else records

    def _run(self, inputs: list[Any], style: _Style, settings: dict[str, Any]) -> list[Records]:
        if not self.tokenizer.languages.codes and self.task.startswith("translation"):
            # transformers passes over them too, for a model of one pair.
            if codes := [name for name in ("src_lang", "tgt_lang") if name in settings]:
                self._notices.log([f"This model has no language codes, so it ignores {' and '.join(codes)}."])
            settings = {name: value for name, value in settings.items() if name not in ("src_lang", "tgt_lang")}
        results = self._report(self.llm.generate([self._prompt(text, style) for text in inputs], **settings))
        return [[self._record(result, output, style) for output in result.outputs] for result in results]

    def _record(self, result: RequestOutput, output: CompletionOutput, style: _Style) -> dict[str, Any]:
        ids = [*(result.decoder_prompt_token_ids or ()), *output.token_ids]
        if style.return_tensors:
            return {f"{self._key}_token_ids": ids}
        text = self._decode(result, ids, cleans_up=bool(style.clean_up_tokenization_spaces))
        return {f"{self._key}_text": text if output.stop_reason is None else output.text}


class TextGeneration(TextPipeline):
    def _is_one(self, inputs: Any) -> bool:
        return isinstance(inputs, str) or _is_chat(inputs)

    def _run(self, inputs: list[Any], style: _Style, settings: dict[str, Any]) -> list[Records]:
        # Texts, chats, and chats that go on with their last message, each in one call.
        kinds = [self._continues(each, style) if _is_chat(each) else None for each in inputs]
        answers = {}
        for kind in dict.fromkeys(kinds):
            some = [each for each, own in zip(inputs, kinds, strict=True) if own is kind]
            if kind is None:
                results = self.llm.generate([self._prompt(text, style) for text in some], **settings)
            else:
                results = self.llm.chat(some, continue_final_message=kind, **settings)
            answers[kind] = iter(self._report(results))
        return [self._records(each, next(answers[kind]), style) for each, kind in zip(inputs, kinds, strict=True)]

    def _continues(self, chat: Any, style: _Style) -> bool:
        asked = style.continue_final_message
        return bool(isinstance(chat[-1], Mapping) and chat[-1].get("role") == "assistant" if asked is None else asked)

    def _records(self, given: Any, result: RequestOutput, style: _Style) -> Records:
        prompt, cleans_up = result.prompt_token_ids, style.clean_up_tokenization_spaces is not False
        if style.return_tensors:
            return [{"generated_token_ids": prompt + output.token_ids} for output in result.outputs]
        start = len(self._decode(result, prompt, cleans_up=cleans_up))
        texts: list[Any] = [
            self._decode(result, prompt + output.token_ids, cleans_up=cleans_up)[start:]
            if output.stop_reason is None
            else output.text
            for output in result.outputs
        ]
        return [
            {"generated_text": text if style.return_full_text is False else self._whole(given, text, style)}
            for text in texts
        ]

    def _whole(self, given: Any, text: str, style: _Style) -> Any:
        if isinstance(given, str):
            return given + text
        if self._continues(given, style):
            return [*given[:-1], {**given[-1], "content": given[-1]["content"] + text}]
        return [*given, {"role": "assistant", "content": text}]


def _is_chat(inputs: Any) -> bool:
    return isinstance(inputs, list | tuple) and bool(inputs) and isinstance(inputs[0], Mapping)

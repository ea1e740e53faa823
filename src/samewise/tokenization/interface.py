"""The methods of transformers' tokenizers that scripts call on `get_tokenizer()`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from dataclasses import fields
from functools import partial
from typing import Any, NoReturn, overload

from samewise.errors import InputError, Notice, NoticeLog, brief
from samewise.settings.kinds import is_text, to_python
from samewise.tokenization.config import TokenizerSettings
from samewise.tokenization.languages import Languages
from samewise.tokenization.padding import EncodedTexts, RowShape

_CLEAN_UPS = [(" " + ending, ending) for ending in ".?!,"] + [(" ' ", "'")]
_CLEAN_UPS += [(" " + ending, ending) for ending in ("n't", "'m", "'s", "'ve", "'re")]


def clean_up(text: str) -> str:
    """transformers' `clean_up_tokenization_spaces`."""
    for spaced, tight in _CLEAN_UPS:
        text = text.replace(spaced, tight)
    return text


class _NamedToken:
    """Such as `pad_token`, which scripts assign."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, tokenizer: "TokenizerInterface", owner: type) -> str | None:
        return tokenizer.special_tokens_map.get(self._name) if tokenizer is not None else None

    def __set__(self, tokenizer: "TokenizerInterface", token: str) -> None:
        if not is_text(token) or tokenizer.id_of(token) is None:
            raise InputError(f"{self._name} must be a token of the vocabulary, such as eos_token, not {brief(token)}.")
        tokenizer.special_tokens_map[self._name] = token


class _NamedTokenId:
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name.removesuffix("_id")

    def __get__(self, tokenizer: "TokenizerInterface", owner: type) -> int | None:
        token = getattr(tokenizer, self._name, None)
        return tokenizer.id_of(token) if token else None

    def __set__(self, tokenizer: "TokenizerInterface", token_id: int) -> None:
        setattr(tokenizer, self._name, tokenizer.convert_ids_to_tokens(token_id))


def _refuse_language(*_: object) -> NoReturn:
    raise InputError("The languages are settings of a request. Give src_lang and tgt_lang to generate or score.")


class TokenizerInterface(ABC):
    bos_token, eos_token, pad_token, unk_token = _NamedToken(), _NamedToken(), _NamedToken(), _NamedToken()
    sep_token, cls_token, mask_token = _NamedToken(), _NamedToken(), _NamedToken()
    bos_token_id, eos_token_id, pad_token_id = _NamedTokenId(), _NamedTokenId(), _NamedTokenId()
    unk_token_id, sep_token_id, cls_token_id = _NamedTokenId(), _NamedTokenId(), _NamedTokenId()
    mask_token_id = _NamedTokenId()
    src_lang = tgt_lang = property(fset=_refuse_language)

    def __init__(self, settings: TokenizerSettings, *, special_ids: Set[int], vocab_size: int, cleans_up: bool) -> None:
        self.settings, self.special_ids, self.cleans_up = settings, frozenset(special_ids), cleans_up
        self.vocab_size = vocab_size
        """Without the added tokens, which `len` counts."""
        self.special_tokens_map, self.chat_templates = dict(settings.special_tokens), dict(settings.chat_templates)
        self.truncation_side, self.padding_side = settings.truncation_side, settings.padding_side
        self.model_max_length = settings.model_max_length
        self._notices = NoticeLog()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get_vocab(self) -> dict[str, int]: ...

    @abstractmethod
    def piece(self, token_id: int) -> str | None:
        """A token's entry in the vocabulary. A model's table may have rows that have none."""

    @abstractmethod
    def id_of(self, piece: str) -> int | None: ...

    @abstractmethod
    def join(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        """The text before its clean-up."""

    @abstractmethod
    def encode_batch(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]: ...

    @abstractmethod
    def encode_target_batch(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]: ...

    @abstractmethod
    def truncate(self, token_ids: list[int], length: int, side: str) -> list[int]: ...

    @property
    @abstractmethod
    def languages(self) -> Languages: ...

    @abstractmethod
    def _encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    @abstractmethod
    def _tokenize(self, text: str) -> list[str]: ...

    def _join_pieces(self, pieces: list[str]) -> str:
        """`tokenize` may give a piece that the vocabulary lacks, and a class that can keep its text does."""
        return self.join(_read_ids(self.convert_tokens_to_ids(pieces)))

    @property
    def all_special_tokens(self) -> list[str]:
        return list(dict.fromkeys([*self.special_tokens_map.values(), *self.settings.extra_special_tokens]))

    @property
    def all_special_ids(self) -> list[int]:
        return list(self.convert_tokens_to_ids(self.all_special_tokens))

    @property
    def chat_template(self) -> str | None:
        """The default one of `chat_templates`."""
        return self.chat_templates.get("default")

    @chat_template.setter
    def chat_template(self, template: str | Mapping[str, str] | None) -> None:
        self.chat_templates = {"default": template} if isinstance(template, str) else dict(template or {})

    def __call__(
        self,
        text: Any = None,
        text_pair: None = None,
        text_target: Any = None,
        *,
        add_special_tokens: bool = True,
        return_attention_mask: bool | None = None,
        return_token_type_ids: bool | None = None,
        verbose: bool = True,
        **keywords: Any,
    ) -> EncodedTexts:
        """The other keywords are the fields of `RowShape`."""
        keywords["padding_side"] = keywords.get("padding_side") or self.padding_side
        shape = RowShape(**{each.name: keywords.pop(each.name) for each in fields(RowShape) if each.name in keywords})
        _refuse({"text_pair": text_pair, **keywords})
        if text_target is not None and self.languages.has_source:
            raise InputError("This model's text_target needs a language. Give the text to score, with its tgt_lang.")
        asked = {"token_type_ids": return_token_type_ids, "attention_mask": return_attention_mask}
        masks = [name for name, each in asked.items() if (name in self.settings.input_names if each is None else each)]
        encode = partial(self._encode_rows, shape=shape, masks=masks, add_special_tokens=add_special_tokens)
        if text is None and text_target is not None:
            return encode(text_target, is_target=True)
        result = encode(text, is_target=False)
        if text_target is not None:
            result["labels"] = encode(text_target, is_target=True)["input_ids"]
        return result

    def encode(self, text: str, add_special_tokens: bool = True, **options: Any) -> list[int]:
        """The options are those of a call."""
        if not isinstance(add_special_tokens, int):
            _refuse({"text_pair": add_special_tokens})  # It is transformers' second argument.
            add_special_tokens = True
        if is_text(text) and not options:
            return self._encode(text, add_special_tokens)
        ids: list[int] = self(text, add_special_tokens=add_special_tokens, **options)["input_ids"]
        return ids

    def tokenize(self, text: str, add_special_tokens: bool = False, **lacking: Any) -> list[str]:
        _refuse({"add_special_tokens": add_special_tokens, **lacking})
        if not is_text(text):
            raise InputError(f"tokenize takes one text in valid Unicode, not {brief(text)}.")
        return self._tokenize(text)

    @overload
    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = ...) -> str: ...

    @overload
    def decode(
        self,
        token_ids: Any,
        skip_special_tokens: bool = ...,
        clean_up_tokenization_spaces: bool | None = ...,
        **lacking: Any,
    ) -> Any: ...

    def decode(
        self,
        token_ids: Any,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
        **lacking: Any,
    ) -> Any:
        """A text, or for a list of lists of ids, a list of texts."""
        _refuse(lacking)
        ids = _as_list(token_ids)
        if ids and isinstance(to_python(ids[0]), list | tuple):
            return [self.decode(row, skip_special_tokens, clean_up_tokenization_spaces) for row in ids]
        text = self.join(_read_ids(ids), skip_special_tokens)
        wanted = self.cleans_up if clean_up_tokenization_spaces is None else clean_up_tokenization_spaces
        return clean_up(text) if wanted and self.settings.may_clean_up else text

    def batch_decode(self, sequences: Any, *options: Any, **keywords: Any) -> list[str]:
        """The options are those of `decode`. As in transformers 5, a flat list of ids is one sequence."""
        texts = self.decode(rows := _as_list(sequences), *options, **keywords)
        return [] if not rows else [texts] if isinstance(texts, str) else texts

    def convert_tokens_to_ids(self, tokens: Any) -> Any:
        """What the vocabulary lacks is the unknown token."""
        if isinstance(tokens, list | tuple):
            return list(map(self.convert_tokens_to_ids, tokens))
        if not is_text(tokens):
            raise InputError(f"convert_tokens_to_ids takes a token's text or a list of them, not {brief(tokens)}.")
        return self.unk_token_id if (number := self.id_of(tokens)) is None else number

    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        skipped = set(self.all_special_ids if skip_special_tokens else ())
        if not isinstance(ids := to_python(ids), list | tuple | range):
            return self.piece(_read_ids([ids])[0])
        return [self.piece(token) for token in _read_ids(ids) if token not in skipped]

    def convert_tokens_to_string(self, tokens: Sequence[str]) -> str:
        return self._join_pieces(_read_texts(tokens))

    def get_chat_template(self, chat_template: str | None = None, tools: Any = None) -> str:
        """`chat_template` is a template, or the name of one of the model's."""
        if chat_template is None:
            chat_template = "tool_use" if tools is not None and "tool_use" in self.chat_templates else "default"
            lacking = (
                "The model has no default chat template" if self.chat_templates else "The model has no chat template"
            )
        elif isinstance(chat_template, str) and "{" in chat_template:
            return chat_template
        else:
            lacking = f"chat_template is {brief(chat_template)}, which is neither a name nor a Jinja template"
        if isinstance(chat_template, str) and chat_template in self.chat_templates:
            return self.chat_templates[chat_template]
        names = f", or one of the names {brief(sorted(self.chat_templates))}" if self.chat_templates else ""
        raise InputError(f"{lacking}. Give a template as chat_template{names}.")

    def apply_chat_template(
        self,
        conversation: Any,
        tools: Any = None,
        documents: Any = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool | str = False,
        tokenize: bool = True,
        *,
        return_dict: bool = True,
        tokenizer_kwargs: Mapping[str, Any] | None = None,
        **variables: Any,
    ) -> Any:
        """Renders as `chat` does, and logs the notices. It also takes the padding and truncation of a call."""
        from samewise.tokenization.chat_prompt import render_chat

        _refuse(
            {name: variables.pop(name, None) for name in ("return_assistant_tokens_mask", "sanitize_control_tokens")}
        )
        options = {"truncation": False, **(tokenizer_kwargs or {}), "add_special_tokens": False}
        for name in variables.keys() & {"padding", "truncation", "max_length", "return_tensors"}:
            options[name] = variables.pop(name)
        template, texts = self.get_chat_template(chat_template, tools), []
        is_many = isinstance(conversation, list | tuple) and conversation and isinstance(conversation[0], list | tuple)
        for messages in conversation if is_many else [conversation]:
            text, notices = render_chat(
                template,
                messages,
                self.special_tokens_map,
                tools=tools,
                documents=documents,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=variables,
            )
            texts.append(text)
            self._notices.log([*notices, *(self.control_token_notices(messages, tools, documents) if tokenize else ())])
        rendered = texts if is_many else texts[0]
        if not tokenize:
            return rendered
        result = self(rendered, **options)
        return result if return_dict else result["input_ids"]

    def control_token_notices(self, *given: object) -> list[Notice]:
        """For a model that has transformers spell out the special tokens that a user's text holds."""
        if not self.settings.sanitizes_chat:
            return []
        text, pieces = repr(given), map(self.piece, sorted(self.special_ids))
        found = [piece for piece in pieces if piece and piece in text]
        words = (
            f"samewise ignores the tokenizer's sanitize_control_tokens, so {brief(found)} in the chat stays special."
        )
        return [Notice("ignored", words)] if found else []

    def _encode_rows(
        self, given: Any, shape: RowShape, masks: list[str], *, add_special_tokens: bool, is_target: bool
    ) -> EncodedTexts:
        rows = (self.encode_target_batch if is_target else self.encode_batch)(_read_texts(given), add_special_tokens)
        limit, side = shape.max_length or self.model_max_length, self.truncation_side
        if limit and shape.truncates and add_special_tokens:
            rows = [self.truncate(row, limit, side) for row in rows]
        elif limit and shape.truncates:
            rows = [row[-limit:] if side == "left" else row[:limit] for row in rows]
        width = shape.width(rows, limit)
        if width is not None and self.pad_token_id is None:
            raise InputError("This tokenizer has no pad token. Set tokenizer.pad_token = tokenizer.eos_token.")
        columns = {"input_ids": shape.padded(rows, self.pad_token_id, width)}
        for name in masks:
            columns[name] = shape.padded([[int(name == "attention_mask")] * len(row) for row in rows], 0, width)
        return shape.result(columns, is_one_text=isinstance(given, str))


def _refuse(arguments: Mapping[str, Any]) -> None:
    """An argument that is switched off asks for nothing."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise InputError(f"samewise's tokenizer does not take {name}. Leave it out, or use transformers' own.")


def _as_list(value: Any) -> list[Any]:
    value = to_python(value)
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _read_texts(given: Any) -> list[str]:
    texts = _as_list(given)
    for text in texts:
        if not is_text(text):
            raise InputError(f"The tokenizer takes a text in valid Unicode, or a list of them, not {brief(text)}.")
    return texts


def _read_ids(given: Sequence[Any]) -> list[int]:
    ids = list(map(to_python, given))
    for token in ids:
        if type(token) is not int or not 0 <= token < 1 << 32:
            raise InputError(
                f"{brief(token)} is not a token id. Give ids from 0 up; replace a label's -100 with padding."
            )
    return ids

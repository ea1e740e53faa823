"""What src_lang and tgt_lang do to a request."""

from samewise.errors import InputError, Notice
from samewise.settings import Setting
from samewise.settings.resolve import ResolvedParams
from samewise.tokenization import Tokenizer


def resolve_languages(params: ResolvedParams, tokenizer: Tokenizer) -> ResolvedParams:
    """Checks the codes, and turns the target's into the token that starts the output."""
    source, target = params.src_lang, params.tgt_lang
    if not (source or target or len(tokenizer.frame[0]) + len(tokenizer.frame[1]) > 1):
        return params
    languages = tokenizer.languages
    if source and languages.codes and not languages.has_source:
        params = params.updated(params.no_effect("src_lang", "this model is told only the target"))
    elif source:
        languages.id_of("src_lang", source)
    if (field := languages.target_is) == "prefix":
        if target:
            languages.id_of("tgt_lang", target)
    elif target:
        token, given = languages.id_of("tgt_lang", target), params.settings[field]
        if given.source == "request" and given.value != token:
            raise InputError(f"{params.cite('tgt_lang')} contradicts {params.cite(field)}. Give only one.")
        return params.updated(**{field: Setting(token, params.settings["tgt_lang"].source)})
    elif not {params.forced_bos_token_id, params.decoder_start_token_id} & {*languages.codes.values()}:
        text = "This model translates into many languages, and none was chosen. Give tgt_lang."
        return params.updated(Notice("assumed", text))
    return params


def source_prefix(params: ResolvedParams, tokenizer: Tokenizer, source: list[int]) -> list[int]:
    """Marian's target goes in front of the source, unless the text starts with it."""
    if not (target := params.tgt_lang) or tokenizer.languages.target_is != "prefix":
        return []
    codes = tokenizer.languages.codes
    if not source or source[0] not in codes.values():
        return [codes[target]]
    if source[0] != codes[target]:
        raise InputError(f"{params.cite('tgt_lang')} contradicts the prompt's {tokenizer.piece(source[0])}. Give one.")
    return []

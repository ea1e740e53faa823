"""What src_lang and tgt_lang do to a request."""

from samewise.errors import InputError
from samewise.settings import Setting
from samewise.settings.resolve import Resolution
from samewise.text import Tokenizer


def settle_languages(resolution: Resolution, tokenizer: Tokenizer) -> None:
    """Checks the codes, and turns the target's into the token that starts the output."""
    source, target = resolution["src_lang"], resolution["tgt_lang"]
    if not (source or target or len(tokenizer.frame[0]) + len(tokenizer.frame[1]) > 1):
        return
    languages = tokenizer.languages
    if source and languages.codes and not languages.has_source:
        resolution.notices.append(f"{resolution.cite('src_lang')} has no effect: this model is told only the target.")
    elif source:
        languages.id_of("src_lang", source)
    if (field := languages.target_is) == "prefix":
        if target:
            languages.id_of("tgt_lang", target)
    elif target:
        token, origin = languages.id_of("tgt_lang", target), resolution.settings["tgt_lang"].source
        if resolution.settings[field].source == "request" and resolution[field] != token:
            raise InputError(f"{resolution.cite('tgt_lang')} contradicts {resolution.cite(field)}. Give only one.")
        resolution.settings[field] = Setting(token, origin)
    elif not {resolution["forced_bos_token_id"], resolution["decoder_start_token_id"]} & {*languages.codes.values()}:
        resolution.notices.append("This model translates into many languages, and none was chosen. Give tgt_lang.")


def source_prefix(resolution: Resolution, tokenizer: Tokenizer, source: list[int]) -> list[int]:
    """Marian's target goes in front of the source, unless the text starts with it."""
    if not (target := resolution["tgt_lang"]) or tokenizer.languages.target_is != "prefix":
        return []
    codes = tokenizer.languages.codes
    if not source or source[0] not in codes.values():
        return [codes[target]]
    if source[0] != codes[target]:
        raise InputError(
            f"{resolution.cite('tgt_lang')} contradicts the prompt's {tokenizer.piece(source[0])}. Give one."
        )
    return []

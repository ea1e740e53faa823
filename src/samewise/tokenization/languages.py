"""The language codes of multilingual models, and where each kind of model wants them."""

import difflib
import re
from collections.abc import Mapping
from typing import Literal

from samewise.errors import InputError, brief

# In the order of their ids, which a bare SentencePiece file does not hold.
MBART = (
    "ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT lv_LV my_MM ne_NP nl_XX "
    "ro_RO ru_RU si_LK tr_TR vi_VN zh_CN"
).split()
MBART50 = (
    MBART
    + (
        "af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF pt_XX "
        "sv_SE sw_KE ta_IN "
        "te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI"
    ).split()
)
M2M100 = {
    "m2m100": (
        "af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu ha he hi hr ht hu "
        "hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr ms my ne nl no ns oc or pa pl ps pt "
        "ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk ur uz vi wo xh yi yo zh zu"
    ).split(),
    "wmt21": "en ha is ja cs ru zh de".split(),
}

_FRAMING_CODE = re.compile(r"([a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3})|__([a-z]{2,3})__")
_MARIAN_CODE = re.compile(r">>([\w-]+)<<")


class Languages:
    """`frame` is what the tokenizer puts before and after a text, and `pieces` has the ids of all that may be codes."""

    def __init__(self, pieces: Mapping[str, int], frame: tuple[list[int], list[int]]) -> None:
        framing = {
            match[1] or match[2]: id for piece, id in pieces.items() if (match := _FRAMING_CODE.fullmatch(piece))
        }
        before, after = frame
        is_first, is_last = (any(id in framing.values() for id in part) for part in (before[:1], after[-1:]))
        self._place = 0 if is_first else -1 if is_last else None
        marian = {match[1]: id for piece, id in pieces.items() if (match := _MARIAN_CODE.fullmatch(piece))}
        self.codes = marian if self._place is None else framing
        self.target_is: Literal["prefix", "forced_bos_token_id", "decoder_start_token_id"] = "forced_bos_token_id"
        if self._place is None:
            self.target_is = "prefix"
        elif is_last and "en_XX" in framing:
            self.target_is = "decoder_start_token_id"

    @property
    def has_source(self) -> bool:
        return self._place is not None

    def id_of(self, name: str, code: str) -> int:
        if code in self.codes:
            return self.codes[code]
        if not self.codes:
            raise InputError(f"This model has no language codes. Leave out {name}; T5 takes a prefix, or a `task`.")
        start = re.split("[_-]", code.lower())[0]

        def nearness(other: str) -> tuple[bool, bool, float]:
            own = other.split("_")[0]
            return (
                own == start,
                own[:2] == start[:2],
                difflib.SequenceMatcher(None, code.lower(), other.lower()).ratio(),
            )

        nearest = sorted(self.codes, key=nearness, reverse=True)[:5]
        raise InputError(f"{name} is {brief(code)}, which this model lacks. The nearest codes: {', '.join(nearest)}.")

    def marked(self, ids: list[int], code: str | None) -> list[int]:
        """A framed text, with this language in place of the one that it has."""
        marked = list(ids)
        if code and self._place is not None and ids and ids[self._place] in self.codes.values():
            marked[self._place] = self.codes[code]
        return marked

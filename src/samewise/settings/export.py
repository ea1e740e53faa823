"""Spells a resolved request out for another system, so that none of that system's defaults can change it."""

from collections.abc import Callable, Mapping, Set
from typing import Any, NamedTuple

from samewise.errors import InputError, brief
from samewise.settings.fields import FIELDS


class Export(NamedTuple):
    request: dict[str, Any]
    inexpressible: list[str]
    """What that system cannot do the same way, in words."""


class _Exporter:
    """Tracks which of the values that matter have found a place."""

    def __init__(self, values: Mapping[str, Any], unused: Set[str], own_ids: Set[str], has_encoder: bool) -> None:
        self.values = {name: FIELDS[name].default if name in unused else value for name, value in values.items()}
        if "max_tokens" in unused:
            self.values["max_tokens"] = None
        self.has_encoder = has_encoder
        self.samples, self.beams = bool(values["do_sample"]), values["num_beams"] > 1
        self.request: dict[str, Any] = {}
        self.remarks: list[str] = []
        # Every system takes the model's own token ids from it, and needs no word for the others here.
        self._placed = {"generation_config", "use_beam_search", "max_tokens", *own_ids}
        self._placed -= {"forced_bos_token_id", "forced_eos_token_id"}

    def __getitem__(self, name: str) -> Any:
        self._placed.add(name)
        return self.values[name]

    def always(self, *names: str, **renamed: str) -> None:
        for theirs, ours in {**{name: name for name in names}, **renamed}.items():
            self.request[theirs] = self[ours]

    def if_on(self, *names: str, **renamed: str) -> None:
        for theirs, ours in {**{name: name for name in names}, **renamed}.items():
            if FIELDS[ours].is_on(self[ours]):
                self.request[theirs] = self[ours]

    def decoder_length(self, bound: str) -> Any:
        """In new tokens. Without a prompt, only an encoder-decoder's `*_length` can be converted."""
        if self.values[f"{bound}_length"] is not None and self.has_encoder:
            return max(self[f"{bound}_length"] - 1, 0)
        return self[f"{bound}_tokens"]

    def finish(self) -> Export:
        if self.samples:
            self.remarks.append("The draws: it samples from the same distribution, but with a generator of its own.")
        lost = [
            f"{name}={brief(value)}"
            for name, value in self.values.items()
            if name not in self._placed and FIELDS[name].is_on(value)
        ]
        return Export(self.request, [*lost, *self.remarks])


def _transformers(w: _Exporter) -> None:
    w.always("do_sample", "num_beams", num_return_sequences="n")
    if w["max_length"] is not None:
        w.request |= {"max_length": w["max_length"], "max_new_tokens": None}
    elif w["max_tokens"]:
        w.always(max_new_tokens="max_tokens")
    else:
        w.remarks.append("A length of 0, or to the end of the context: give a prompt to get a number.")
    if w["min_length"] is not None:
        w.request |= {"min_length": w["min_length"], "min_new_tokens": None}
    else:
        w.always(min_new_tokens="min_tokens")
    if w.samples:
        w.always("temperature", "top_h", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
        w.request["top_k"] = max(w["top_k"], 0)
    if w.beams:
        w.always("length_penalty", "early_stopping")
    if w.values["num_beam_groups"] == 1:  # Version 5 has no diverse beams of its own.
        w.always("num_beam_groups", "diversity_penalty")
    w.always("repetition_penalty", "encoder_repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size")
    w.always("renormalize_logits", "forced_bos_token_id", "exponential_decay_length_penalty")
    lists = ("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "forced_eos_token_id")
    w.request |= {name: w[name] or None for name in lists}
    biases = {(token,): bias for token, bias in (w["logit_bias"] or {}).items()}
    for ids, bias in w["sequence_bias"] or ():
        biases[tuple(ids)] = biases.get(tuple(ids), 0.0) + bias
    w.request["sequence_bias"] = [[list(ids), bias] for ids, bias in biases.items()] or None
    w.request["stop_strings"] = w["stop"] or None
    ending = [*([] if w["ignore_eos"] else w["eos_token_id"] or []), *(w["stop_token_ids"] or [])]
    w.request["eos_token_id"] = list(dict.fromkeys(ending)) or None
    if w.has_encoder:
        w.if_on("decoder_start_token_id", "bos_token_id")


def _vllm(w: _Exporter) -> None:
    w.request["temperature"] = w["temperature"] if w["do_sample"] else 0.0
    w.request |= {"max_tokens": w.decoder_length("max"), "min_tokens": w.decoder_length("min")}
    w.always("n", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
    w.always("ignore_eos", "skip_special_tokens")
    w.if_on("seed", "stop", "stop_token_ids", "include_stop_str_in_output", "logit_bias", "allowed_token_ids")
    w.if_on("bad_words", "structured_outputs", "logprobs", "prompt_logprobs")
    w.if_on("truncate_prompt_tokens", "truncation_side")
    if w.beams:
        w.request |= {"use_beam_search": True, "n": w["num_beams"], "length_penalty": w["length_penalty"]}
        w.remarks.append(
            "The search: vLLM's returns every beam, applies no penalty or minimum, and stops by another rule."
        )
    if w["min_p"] and (w["top_k"] > 0 or w["top_p"] < 1):
        w.remarks.append("The order of the filters: vLLM applies min_p before top_k and top_p.")
    if w.has_encoder:
        w.remarks.append("The model: vLLM itself runs neither T5 nor BART.")


def _lmi(w: _Exporter) -> None:
    # Its default handler ignores do_sample and stop_sequences, and the rolling one reads them.
    w.always("do_sample", "n", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
    w.request |= {"temperature": w["temperature"] if w.samples else 0.0, "max_new_tokens": w.decoder_length("max")}
    w.always("skip_special_tokens", ignore_eos_token="ignore_eos")
    w.if_on(
        "seed",
        "stop",
        "stop_token_ids",
        "include_stop_str_in_output",
        "logprobs",
        "prompt_logprobs",
        stop_sequences="stop",
    )
    w.request = {"parameters": {name: value for name, value in w.request.items() if value is not None}}


def _tgi(w: _Exporter) -> None:
    # It refuses neutral values, and samples as soon as a filter is named.
    w.always("do_sample")
    w.request["max_new_tokens"] = w.decoder_length("max")
    w.if_on("temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "seed", "stop")
    if w.values["truncation_side"] == "left" and (w.values["truncate_prompt_tokens"] or 0) > 0 and w["truncation_side"]:
        w.always(truncate="truncate_prompt_tokens")
    if w["stop"] and not w["include_stop_str_in_output"]:
        w.remarks.append("The cut: TGI keeps the stop string in the text.")
    w.request = {"parameters": w.request}


def _openai(w: _Exporter) -> None:
    w.request["temperature"] = w["temperature"] if w["do_sample"] else 0.0
    if (length := w.decoder_length("max")) is not None:
        w.request["max_tokens"] = length
    w.always("n", "top_p", "presence_penalty", "frequency_penalty")
    w.if_on("seed", "stop", "logit_bias", "logprobs", "best_of")


TARGETS: dict[str, Callable[[_Exporter], None]] = {
    "transformers": _transformers,
    "vllm": _vllm,
    "lmi": _lmi,
    "tgi": _tgi,
    "openai": _openai,
}


def export(system: str, values: Mapping[str, Any], unused: Set[str], own_ids: Set[str], *, has_encoder: bool) -> Export:
    if system not in TARGETS:
        raise InputError(f"The system is {brief(system)}, but must be one of {', '.join(TARGETS)}.")
    writer = _Exporter(values, unused, own_ids, has_encoder)
    TARGETS[system](writer)
    if system in ("vllm", "tgi", "openai") and len(writer.values["stop"] or []) > 4:
        writer.remarks.append("More than 4 stop strings.")
    return writer.finish()

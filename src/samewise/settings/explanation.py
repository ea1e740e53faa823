"""What `explain` returns: each setting, its source and what it overrode, and the same request for other systems."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from samewise.errors import InputError, Notice, brief
from samewise.settings.export import Export, export
from samewise.settings.fields import ALL_FIELDS, TOKEN_FIELDS
from samewise.settings.layers import Setting
from samewise.settings.resolve import LENGTH_PAIRS, ResolvedParams


@dataclass(frozen=True)
class Explanation:
    """Prints as a table."""

    settings: Mapping[str, Setting]
    overridden: Mapping[str, list[Setting]]
    """The other values of lower layers, highest first. The built-in one is left out."""
    unused: Mapping[str, str]
    """Why each of these values has no effect."""
    notices: list[Notice]
    tasks: list[str]
    """What the model offers for the option `task`."""
    _export: Callable[[str], Export] = field(repr=False, compare=False)

    def request_for(self, system: str) -> Export:
        """The explicit request on which transformers, vllm, lmi, tgi or openai decodes the same way."""
        return self._export(system)

    def __str__(self) -> str:
        rows = [("setting", "value", "source", "")]
        for name, setting in self.settings.items():
            remarks = [f"overrides {brief(lower.value)} ({lower.source})" for lower in self.overridden.get(name, [])]
            if name in self.unused and ALL_FIELDS[name].is_on(setting.value):
                remarks.append(f"no effect: {self.unused[name]}")
            value = "the rest of the context" if (name, setting.value) == ("max_tokens", None) else brief(setting.value)
            rows.append((name, value, setting.source, "; ".join(remarks)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        footer = [*self.notices, *([f"Tasks: {', '.join(map(brief, self.tasks))}"] if self.tasks else [])]
        return "\n".join([*lines, "", *footer]).rstrip()


def explain(
    params: ResolvedParams,
    fitted: ResolvedParams,
    tasks: list[str],
    prefix: str,
    bad_word_ids: list[list[int]],
    *,
    has_encoder: bool,
) -> Explanation:
    """`fitted` is `params` with its lengths fitted to a prompt, if there is one. The rest describes the model."""
    settings, notices = fitted.settings, list(fitted.notices)
    overridden = {
        name: [
            Setting(layer.values[name], layer.source)
            for layer in params.layers[:-1]
            if layer.values.get(name, setting.value) != setting.value
        ]
        for name, setting in settings.items()
    }
    unused = {name: reason for name in settings if (reason := params.why_unused(name))}
    for tokens, length in LENGTH_PAIRS:
        if length in unused:
            continue
        if settings[tokens] is params.settings[tokens]:
            unused[tokens] = f"{length} ({settings[length].source}) decides"
        else:
            unused[length] = f"for this prompt it comes to {tokens}={settings[tokens].value}"

    def request_for(system: str) -> Export:
        if params.is_for_speech:
            raise InputError("A transcription cannot be spelt out for another system. Its settings are transformers'.")
        values = {name: setting.value for name, setting in settings.items()}
        own_ids = {name for name in TOKEN_FIELDS if params.layer_of(name).is_own}
        if system == "transformers":
            values |= {"bad_words": None, "bad_words_ids": [*(params.bad_words_ids or []), *bad_word_ids]}
        request, lost = export(system, values, set(unused), own_ids, has_encoder=has_encoder)
        if system == "transformers":
            request |= {key: None for layer in params.layers if layer.is_own for key in layer.unimplemented}
        return Export(request, lost + [f"The prefix: put {brief(prefix)} before each prompt."] * bool(prefix))

    notices += [
        Notice("inherited", f"The model's settings come from {layer.gguf_file}.")
        for layer in params.layers
        if layer.gguf_file
    ]
    if prefix:
        notices.append(Notice("inherited", f"The task puts {brief(prefix)} before each prompt."))
    overridden = {name: lower for name, lower in overridden.items() if lower}
    return Explanation(settings, overridden, unused, notices, tasks, request_for)

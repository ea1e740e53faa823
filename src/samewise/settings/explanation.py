"""What `explain` returns: each setting, its source and what it overrode, and the same request for other systems."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from samewise.errors import brief
from samewise.settings.export import Export, export
from samewise.settings.fields import FIELDS
from samewise.settings.layers import Setting
from samewise.settings.resolve import LENGTH_PAIRS, Resolution


@dataclass(frozen=True)
class Explanation:
    """Prints as a table."""

    settings: Mapping[str, Setting]
    overridden: Mapping[str, list[Setting]]
    """The other values of lower layers, highest first. The built-in one is left out."""
    unused: Mapping[str, str]
    """Why each of these values has no effect."""
    notices: list[str]
    tasks: list[str]
    """What the model offers for the option `task`."""
    _has_encoder: bool = field(repr=False)
    _bad_word_ids: list[list[int]] = field(repr=False)

    def request_for(self, system: str) -> Export:
        """The explicit request on which transformers, vllm, lmi, tgi or openai decodes the same way."""
        values = {name: setting.value for name, setting in self.settings.items()}
        if system == "transformers":
            values |= {"bad_words": None, "bad_words_ids": [*(values["bad_words_ids"] or []), *self._bad_word_ids]}
        return export(system, values, set(self.unused), has_encoder=self._has_encoder)

    def __str__(self) -> str:
        rows = [("setting", "value", "source", "")]
        for name, setting in self.settings.items():
            remarks = [f"overrides {brief(lower.value)} ({lower.source})" for lower in self.overridden.get(name, [])]
            if name in self.unused and FIELDS[name].is_on(setting.value):
                remarks.append(f"no effect: {self.unused[name]}")
            value = "the rest of the context" if (name, setting.value) == ("max_tokens", None) else brief(setting.value)
            rows.append((name, value, setting.source, "; ".join(remarks)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        footer = [*self.notices, *([f"Tasks: {', '.join(map(brief, self.tasks))}"] if self.tasks else [])]
        return "\n".join([*lines, "", *footer]).rstrip()


def explain(
    resolution: Resolution,
    settings: Mapping[str, Setting],
    notices: list[str],
    tasks: list[str],
    *,
    has_encoder: bool,
    bad_word_ids: list[list[int]],
) -> Explanation:
    """`settings` are the resolution's, with the lengths fitted if there is a prompt."""
    overridden = {
        name: [
            Setting(layer.values[name], layer.source)
            for layer in resolution.layers[:-1]
            if layer.values.get(name, setting.value) != setting.value
        ]
        for name, setting in settings.items()
    }
    unused = {name: reason for name in FIELDS if (reason := resolution.why_unused(name))}
    for tokens, length in LENGTH_PAIRS:
        if length in unused:
            continue
        if settings[tokens] is resolution.settings[tokens]:
            unused[tokens] = f"{length} ({settings[length].source}) decides"
        else:
            unused[length] = f"for this prompt it comes to {tokens}={settings[tokens].value}"
    return Explanation(
        settings,
        {name: lower for name, lower in overridden.items() if lower},
        unused,
        notices,
        tasks,
        has_encoder,
        bad_word_ids,
    )

"""LMI's way to set a server up: serving.properties, then OPTION_* and HF_MODEL_ID."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from samewise.checkpoint.adapter_config import CONFIG as ADAPTER_CONFIG
from samewise.checkpoint.files import read_text
from samewise.errors import InputError, brief
from samewise.server.config import SERVER_OPTIONS
from samewise.settings.kinds import FLAG
from samewise.settings.options import OPTIONS

SAGEMAKER_FOLDER = Path("/opt/ml/model")
SAGEMAKER_OPTIONS = {"host": "0.0.0.0", "port": 8080}

_FILE = "serving.properties"
_ENTRY = re.compile(r"([\w.-]+)\s*[=:]\s*(.*)")
_QUOTED = re.compile(r"""(["'])(.*)\1""")
_RENAMED = {
    "max_rolling_batch_size": "max_num_seqs",
    "quantize": "quantization",
    "tensor_parallel_degree": "tensor_parallel_size",
}
_KNOWN = OPTIONS | {option.name: option for option in SERVER_OPTIONS}
# The engine refuses these by name, unless they are off.
_LACKING = ("tensor_parallel_size",)
_OFF = ("max", "1", "false", "none")
# To LMI a task is a kind of pipeline.
_PIPELINES = ("text-generation", "text2text-generation", "conversational", "generate", "auto")
# Variables that stand for a key. Those for the revision belong to the model that HF_MODEL_ID names on the hub.
_REVISIONS = ("HF_REVISION", "HF_MODEL_REVISION")
_VARIABLES = {"HF_MODEL_QUANTIZE": "option.quantize", "HF_MODEL_TRUST_REMOTE_CODE": "option.trust_remote_code"}
# The others that LMI's or TGI's container reads.
_IDLE_VARIABLE = re.compile(
    r"SERVING_\w+|HF_TASK|TENSOR_PARALLEL_DEGREE|SM_NUM_GPUS|ENABLE_CUDA_GRAPHS|SAGEMAKER_PROGRAM"
    r"|MAX_(INPUT_(LENGTH|TOKENS)|TOTAL_TOKENS|BATCH_\w+|CONCURRENT_REQUESTS)"
)
_IDLE_FILES = ("model.py", "requirements.txt", "code/inference.py")


class Deployment(NamedTuple):
    model: str
    options: dict[str, Any]
    """The engine's and the server's."""
    ignored: list[str]


def read_deployment(folder: Path, environment: Mapping[str, str]) -> Deployment:
    entries = {"option.model_id": environment.get("HF_MODEL_ID", "")}
    entries |= {key: environment[name] for name, key in _VARIABLES.items() if environment.get(name)}
    entries |= {
        f"option.{name.removeprefix('OPTION_').lower()}": text
        for name, text in environment.items()
        if name.startswith("OPTION_")
    }
    entries |= _read_file(folder / _FILE) if (folder / _FILE).exists() else {}

    model = entries.pop("option.model_id") or (str(folder) if (folder / "config.json").exists() else "")
    if not model:
        raise InputError(f"There is no model. Give MODEL, set HF_MODEL_ID, or put option.model_id in {folder / _FILE}.")
    if model.startswith("s3://"):
        raise InputError(f"The model is {brief(model)}, but samewise does not read S3. Copy it into a folder.")
    is_local = (folder / model).is_dir()
    revisions = {name: environment[name] for name in _REVISIONS if environment.get(name)}
    if revisions and model == environment.get("HF_MODEL_ID") and not is_local:
        entries.setdefault("option.revision", next(iter(revisions.values())))

    options, ignored = {}, []
    for key, text in entries.items():
        name = key.removeprefix("option.") if key.startswith("option.") else ""
        name = _RENAMED.get(name, name)
        if name == "quantization" and text.lower() in _OFF:
            continue
        if name in _KNOWN and not (name == "task" and text in _PIPELINES):
            kind = _KNOWN[name].kind
            options[name] = kind.from_text(text.lower() if kind is FLAG else text)
        elif name in _LACKING:
            options[name] = None if text.lower() in _OFF else text
        else:
            ignored.append(key)
    ignored += [name for name, revision in revisions.items() if revision != options.get("revision")]
    ignored += filter(_IDLE_VARIABLE.fullmatch, environment)
    ignored += [name for name in _IDLE_FILES if (folder / name).exists() or (folder / model / name).exists()]
    found = (path.parent for place in (folder, folder / model) for path in place.glob(f"adapters/*/{ADAPTER_CONFIG}"))
    if adapters := {path.name: str(path) for path in sorted(found)}:
        options.setdefault("lora_modules", adapters)
    return Deployment(str(folder / model) if is_local else model, options, ignored)


def unread_beside(model: str, folder: Path, environment: Mapping[str, str]) -> list[str]:
    """What would set the server up, had the command line not named a model."""
    files = dict.fromkeys(str(place / _FILE) for place in (folder, Path(model)) if os.path.isfile(place / _FILE))  # noqa: PTH113
    return [*files, *(name for name in environment if name.startswith("OPTION_") or name in (*_REVISIONS, *_VARIABLES))]


def _read_file(path: Path) -> dict[str, str]:
    entries = {}
    for number, line in enumerate(map(str.strip, read_text(path).splitlines()), 1):
        if match := _ENTRY.fullmatch(line):
            quoted = _QUOTED.fullmatch(match[2])
            entries[match[1].lower().replace("-", "_")] = quoted[2] if quoted else match[2]
        elif line and line[0] not in "#!":
            raise InputError(f"Line {number} of {path} is not key=value. Mend it, or start it with #.")
    return entries

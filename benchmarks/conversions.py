"""The peers' own forms of a model, which are made on first use and kept."""

import os
import subprocess
import sys
from pathlib import Path

CONVERSIONS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "samewise-peers"


def converted(model: str, name: str) -> Path:
    folder = CONVERSIONS / model.replace("/", "--")
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name


def prepare_ct2(model: str, *flags: str) -> Path:
    """Gives the model's folder, and keeps the converter out of this process, whose memory is measured.

    Call it before importing CTranslate2, which loads its converters' libraries whenever they are installed.
    """
    sys.modules.update(dict.fromkeys(("torch", "transformers")))
    if not (folder := converted(model, "ct2")).exists():
        converter = [sys.executable, "-m", "ctranslate2.converters.transformers", "--quantization", "float32"]
        subprocess.run([*converter, "--model", model, "--output_dir", folder, *flags], check=True)
    return folder


def gguf_file(model: str, dtype: str) -> Path:
    """Needs llama-quantize on PATH, and the model as BF16.gguf among its conversions."""
    if not (file := converted(model, f"{dtype}.gguf")).exists():
        subprocess.run(["llama-quantize", converted(model, "BF16.gguf"), file, dtype], check=True, stdout=sys.stderr)
    return file

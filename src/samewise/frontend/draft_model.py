"""The draft model that `speculative_config` names, and whether it suits the model."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from samewise.backends import machine
from samewise.backends.registry import load_runner
from samewise.backends.runner import Runner
from samewise.checkpoint import Checkpoint
from samewise.errors import InputError, LoadError, brief
from samewise.frontend.model_spec import ModelSpec
from samewise.models.registry import obstacle
from samewise.settings.options import EngineConfig
from samewise.settings.speculative import read_speculative

_log = logging.getLogger("samewise")


def find_draft_model(target: ModelSpec) -> ModelSpec | None:
    """No output needs one, so what samewise cannot run gets a warning and is left out."""
    options = target.options
    config, idle = read_speculative(options.speculative_config)
    if idle:
        _log.warning("These entries of speculative_config have no effect in samewise: %s.", ", ".join(idle))
    if not (name := config.draft_model):
        return None
    own = EngineConfig(
        revision=config.revision,
        download_dir=options.download_dir,
        generation_config="none",
        quantization=None if config.quantization == "none" else config.quantization,
        use_tqdm_on_load=options.use_tqdm_on_load,
    )
    if not options.enable_speculation:
        reason = "enable_speculation is off"
    elif target.backend.name != "cpu":
        reason = f"the {target.backend.name} backend takes no drafts"
    elif machine.instruction_set() not in machine.MEMORY_BOUND_TOKENS:
        reason = f"drafts are off on the {machine.instruction_set()} instruction set"
    else:
        with _blaming_the_draft():
            lacking = obstacle(Checkpoint(name, own).config)
            if not lacking:
                return _checked(ModelSpec(name, own), target)
        reason = f"samewise has no kernels for {lacking}"
    _log.warning("The draft model %s has no effect, since %s.", name, reason)
    return None


def load_draft_model(draft: ModelSpec, target: Runner) -> None:
    with _blaming_the_draft():
        load_runner(draft.backend, draft.checkpoint, draft.family, draft.dims, draft.options, drafts_for=target)


@contextmanager
def _blaming_the_draft() -> Iterator[None]:
    """A fault in a checkpoint is worded for the main model, and its advice would be taken for that one."""
    try:
        yield
    except (InputError, LoadError) as error:
        error.args = (f"In speculative_config: {error}",)
        raise


def _checked(draft: ModelSpec, target: ModelSpec) -> ModelSpec:
    advice = "Choose a smaller model of the same series, or leave out speculative_config."
    if draft.dims.has_encoder != target.dims.has_encoder:
        kind = "an" if draft.dims.has_encoder else "no"
        raise InputError(f"The draft model {draft.name} has {kind} encoder, unlike {target.name}. {advice}")
    if draft.dims.features != target.dims.features:
        raise InputError(
            f"The draft model {draft.name} does not read what {target.name} reads: both must take text, or both sound "
            f"with the same number of mel bins. {advice}"
        )
    ours, theirs = target.tokenizer, draft.tokenizer
    # Models of one series differ in the special tokens that they add, and in how far they pad their tables.
    special = {*ours.special_ids, *theirs.special_ids}
    for token in range(min(len(ours), len(theirs))):
        if token not in special and ours.piece(token) != theirs.piece(token):
            raise InputError(
                f"The draft model {draft.name} has another vocabulary than {target.name}: token {token} is "
                f"{brief(theirs.piece(token))} in one and {brief(ours.piece(token))} in the other. {advice}"
            )
    return draft

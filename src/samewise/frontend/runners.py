from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

from samewise.backends.inventory import check_complete
from samewise.checkpoint.adapter import Adapter
from samewise.checkpoint.tensors import Tensors
from samewise.frontend.profile import Profile
from samewise.ops import Model
from samewise.plan import Runner


def open_runner(
    profile: Profile, options: Mapping[str, Any], wrap: Callable[[Model], Model] = lambda model: model
) -> Runner:
    """Loads the weights onto the profile's backend. `wrap` may stand a model of its own in front of our family."""
    shared = {"dtype": options["dtype"], "threads": options["threads"], "cache_bytes": options["kv_cache_memory_bytes"]}
    if profile.family is None:
        from samewise.backends.transformers.runner import TransformersRunner

        return TransformersRunner(
            profile.files.location, profile.files.revision, profile.shape, device=options["device"], **shared
        )
    prefix = profile.family.tensor_prefix
    adapter = Adapter(profile.adapter_files, prefix) if profile.adapter_files else None
    with closing(Tensors(profile.files, prefix, adapter)) as tensors:
        check_complete(profile.files.name, profile.family, tensors)
        model = wrap(profile.family)
        if profile.backend.name == "torch":
            from samewise.backends.torch import TorchRunner

            return TorchRunner(model, tensors, device=options["device"], **shared)
        from samewise.backends.cpu import CpuRunner

        screens = options["enable_vocabulary_screening"]
        return CpuRunner(model, tensors, quantization=options["quantization"], screens=screens, **shared)

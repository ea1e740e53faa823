"""Changed weights, and what a fresh engine makes of them."""

import copy
import shutil
from pathlib import Path

import torch

from tests.support.models import Model
from tests.support.requests import bits

LONG_PROMPT = list(range(5, 45))
FILTERING = {
    "do_sample": True,
    "top_p": 0.5,
    "top_k": 2,
    "repetition_penalty": 1.7,
    "temperature": 0.3,
    "max_length": 9,
}


def trained(model, folder, only="", seed=0):
    """A copy in which the parameters that have `only` in their name have moved."""
    network = copy.deepcopy(model.theirs)
    torch.manual_seed(seed)
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            if only in name and "embed_positions" not in name:
                parameter += torch.randn_like(parameter) / 20
    shutil.copytree(model.name, folder)
    network.save_pretrained(folder)
    result = Model(Path(folder))
    result.theirs = network
    return result


def behaviour(llm):
    """With and without logprobs, since screening has a copy of the weights of its own."""
    settings = [{}, {"logprobs": 2, "seed": 1, "temperature": 0.8, "n": 2}]
    return [bits(llm.generate([LONG_PROMPT], max_tokens=12, ignore_eos=True, **each)[0]) for each in settings]


def resident_megabytes():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) / 1024


def logprobs_of(output):
    return [entries[token].logprob for token, entries in zip(output.token_ids, output.logprobs, strict=True)]

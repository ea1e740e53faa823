"""Prints native PyTorch's text and samewise's for each prompt, from an encoder-decoder in one data type."""

import argparse
import sys

from samewise import LLM, SamewiseError

try:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
except ImportError:
    sys.exit('This example needs PyTorch and transformers. Install the torch extra: pip install "samewise[torch]"')

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="google-t5/t5-small")
parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
parser.add_argument("--backend", default="auto")
parser.add_argument("prompts", nargs="*", default=["Who are you?", "How do you like your egg made"])
arguments = parser.parse_args()
settings = {"max_new_tokens": 100, "do_sample": False}

try:
    with LLM(arguments.model, dtype=arguments.dtype, backend=arguments.backend) as llm:
        results = llm.generate(arguments.prompts, **settings)
except SamewiseError as error:
    sys.exit(f"error: {error}")
if results[0].encoder_prompt is None:
    sys.exit(f"error: {arguments.model} has no encoder. Use a model such as google-t5/t5-small.")

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForSeq2SeqLM.from_pretrained(arguments.model, dtype=arguments.dtype)
for result in results:
    [ids] = model.generate(**tokenizer(result.prompt, return_tensors="pt"), **settings)
    print(f"Prompt:         {result.prompt!r}")
    print(f"Native PyTorch: {tokenizer.decode(ids, skip_special_tokens=True)!r}")
    print(f"samewise:       {result.outputs[0].text!r}\n")

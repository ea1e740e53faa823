"""Saves a random model of Opus-MT's shape, and a workload for run.py: 4 beams and a forced length."""

import argparse
import json
from pathlib import Path

import torch
import transformers as hf

VOCABULARY = 58101


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path, help="whose prompts to take")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    folder, pad = arguments.folder.resolve(), VOCABULARY - 1
    sizes = {
        f"{stack}_{name}": size
        for stack in ("encoder", "decoder")
        for name, size in (("layers", 6), ("attention_heads", 8), ("ffn_dim", 2048))
    }
    config = hf.MarianConfig(
        d_model=512, max_position_embeddings=512, activation_function="swish", scale_embedding=True, **sizes
    )
    torch.manual_seed(0)
    model = hf.MarianMTModel(config)
    model.generation_config.update(bad_words_ids=[[pad]], forced_eos_token_id=None)
    model.save_pretrained(folder)

    # T5's pieces give the sources a realistic length. CTranslate2 wants the padding token last.
    pieces = json.loads(hf.AutoTokenizer.from_pretrained("google-t5/t5-small").backend_tokenizer.to_str())["model"][
        "vocab"
    ]
    pieces = [("</s>", 0.0), ("<s>", 0.0), *map(tuple, pieces[2:32000])]
    pieces += [(f"<filler_{number}>", -99.0) for number in range(len(pieces), pad)] + [("<pad>", 0.0)]
    hf.T5Tokenizer(vocab=pieces, extra_ids=0).save_pretrained(folder)
    options = {"num_beams": 4, "min_new_tokens": 32, "max_new_tokens": 32}
    work = json.loads(arguments.workload.read_text()) | {"model": str(folder), "options": options}
    (folder / "opus-shape.json").write_text(json.dumps(work))


if __name__ == "__main__":
    main()

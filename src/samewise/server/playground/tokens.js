// A reply's tokens, coloured by their probability. Tokens that share a character or an emoji are shown as one.

import { add } from "./dom.js";

const BROKEN = "\ufffd"; // How a token spells a part of a character.
const graphemes = new Intl.Segmenter();

function continues(before, text) {
  return text !== "\n" && graphemes.segment(before + text).containing(before.length)?.index < before.length;
}

export class TokenView {
  count = 0;
  #box;
  #last = null;
  #decoder = new TextDecoder();
  #characters = [];

  constructor(box) {
    this.#box = box;
  }

  /** A chat gives each token's bytes, and a completion its offset in the text, in code points. */
  append(text, logprobs) {
    for (const character of text) this.#characters.push(character);
    for (const { token, logprob, bytes } of logprobs?.content ?? []) {
      this.#show(token.includes(BROKEN) ? this.#decoder.decode(new Uint8Array(bytes), { stream: true }) : token, logprob);
      if (!token.includes(BROKEN)) this.#decoder.decode();
    }
    logprobs?.tokens?.forEach((token, i) => {
      const own = this.#characters.slice(logprobs.text_offset[i], logprobs.text_offset[i + 1]).join("");
      this.#show(token.includes(BROKEN) ? own : token, logprobs.token_logprobs[i]);
    });
  }

  #show(text, logprob) {
    const joins = this.#last && (this.#last.text === "" || continues(this.#last.text, text));
    const group = joins ? this.#last : { span: add(this.#box, "span"), text: "", logprob: 0, size: 0 };
    group.text += text;
    group.size += 1;
    group.span.textContent = group.text.replaceAll("\n", "↵\n");
    if (logprob !== null) {
      group.logprob += logprob;
      const probability = Math.exp(group.logprob);
      group.span.style.setProperty("--doubt", 1 - probability);
      group.span.title = `${(100 * probability).toFixed(1)}%${group.size > 1 ? `, ${group.size} tokens` : ""}`;
    }
    this.#last = group;
    this.count += 1;
  }
}

// A reply's tokens, coloured by their probability. Tokens that share a character or an emoji are shown as one.

import { add } from "./dom.js";

const BROKEN = "\ufffd"; // How a token spells a part of a character.
const MOST_SHOWN = 2000; // Each is an element, and many make the page slow.
const graphemes = new Intl.Segmenter();

function continues(before, text) {
  return text !== "\n" && graphemes.segment(before + text).containing(before.length)?.index < before.length;
}

export class TokenView {
  count = 0;
  #box;
  #last = null;
  #waiting = []; // The logprobs of tokens whose character is not whole yet.
  #decoder = new TextDecoder();
  #characters = [];

  constructor(box) {
    this.#box = box;
  }

  /** A chat gives each token's bytes, and a completion its offset in the text, in code points. */
  append(text, logprobs) {
    for (const character of text) this.#characters.push(character);
    for (const { token, logprob, bytes } of logprobs?.content ?? []) {
      const isPart = token.includes(BROKEN);
      const decoded = this.#decoder.decode(new Uint8Array(isPart ? bytes : []), { stream: isPart });
      this.#show(isPart ? decoded : decoded + token, logprob);
    }
    logprobs?.tokens?.forEach((token, i) => {
      const own = this.#characters.slice(logprobs.text_offset[i], logprobs.text_offset[i + 1]).join("");
      this.#show(token.includes(BROKEN) ? own : token, logprobs.token_logprobs[i]);
    });
  }

  #show(text, logprob) {
    this.count += 1;
    if (this.count === MOST_SHOWN + 1) add(this.#box, "p", `Only the first ${MOST_SHOWN} tokens are shown.`, "faint");
    if (this.count > MOST_SHOWN) return;
    this.#waiting.push(logprob);
    if (!text) return;
    const joins = this.#last && continues(this.#last.text, text);
    const group = joins ? this.#last : (this.#last = { span: add(this.#box, "span"), text: "", logprobs: [] });
    group.text += text;
    group.logprobs.push(...this.#waiting.splice(0));
    group.span.textContent = group.text.replaceAll("\n", "↵\n");
    if (group.logprobs.includes(null)) return; // An echoed prompt's first token has none.
    const probability = Math.exp(group.logprobs.reduce((sum, each) => sum + each)), size = group.logprobs.length;
    group.span.style.setProperty("--doubt", 1 - probability);
    group.span.title = `${(100 * probability).toFixed(1)}%${size > 1 ? `, ${size} tokens` : ""}`;
  }
}

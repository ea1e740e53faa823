// One reply on the page: its texts, its notices, and how it came about.

import { add, addCopy, byId } from "./dom.js";
import { show } from "./json.js";
import { TokenView } from "./tokens.js";

const ALWAYS_SHOWN = ["max_tokens", "do_sample", "num_beams"];

class OutputView {
  text = "";
  #card;

  constructor(parent, isOpen) {
    this.#card = addCopy(parent, "output-template");
    this.#card.querySelector(".text").append("");
    this.#card.querySelector("details").open = isOpen;
    this.tokens = new TokenView(this.#card.querySelector(".tokens"));
  }

  append(choice, model) {
    const message = choice.delta ?? choice.message, text = choice.text ?? message.content ?? "";
    if (message?.reasoning) {
      this.#card.querySelector(".reasoning").hidden = false;
      this.#card.querySelector(".reasoning").append(message.reasoning);
    }
    this.text += text;
    this.#card.querySelector(".text").firstChild.appendData(text);
    this.tokens.append(text, choice.logprobs);
    this.#card.querySelector("details").hidden = !this.tokens.count;
    this.#card.classList.toggle("sample", choice.score === undefined);
    this.name = choice.score === undefined ? model : `Beam ${choice.index + 1} · score ${choice.score.toFixed(4)}`;
    this.label(choice.finish_reason && (choice.finish_reason === "length" ? "cut by max_tokens" : "ended"));
    this.isFinished = Boolean(choice.finish_reason);
  }

  label(ending) {
    this.#card.querySelector("h2").textContent = [this.name, ending].filter(Boolean).join(" · ");
  }
}

export class ReplyView {
  outputs = [];
  #request;
  #isOpen;
  #received = [];
  #hasSeed = false;

  /** With `isOpen`, the tokens and the settings are unfolded. */
  constructor(parent, request, isOpen) {
    this.element = addCopy(parent, "reply-template");
    this.#request = request;
    this.#isOpen = this.#part("explanation").open = isOpen;
    this.#part("sent").textContent = `POST ${request.path}\n${request.body}`;
    this.#part("exchange").addEventListener("toggle", () => this.#showReceived());
    request.notes.forEach((note) => this.note(note));
  }

  #part(name) {
    return this.element.querySelector(`.${name}`);
  }

  note(text) {
    add(this.#part("notices"), "li", text);
  }

  append(chunk, json) {
    this.#received.push(json);
    this.showChunk(chunk);
  }

  showChunk(chunk) {
    for (const choice of chunk.choices) {
      while (this.outputs.length <= choice.index) this.outputs.push(new OutputView(this.#part("outputs"), this.#isOpen));
      this.outputs[choice.index].append(choice, chunk.model);
      if (choice.seed !== undefined) this.showSeed(choice.seed);
    }
    if (!chunk.choices.length) return; // The chunk with the usage repeats the rest.
    this.showProvenance(chunk);
    const { num_beams: beams, n } = chunk.settings ?? {};
    if (beams?.value > 1 && n.source === "default") this.note(`This is the best of ${beams.value} beams. Set n to see more.`);
  }

  showProvenance(chunk) {
    for (const notice of chunk.notices ?? []) this.note(notice);
    if (chunk.settings) this.#showSettings(chunk.settings);
  }

  /** `cause` says why the reply did not reach its end, if it did not. */
  end(cause) {
    this.#showReceived();
    if (!cause) return;
    for (const output of this.outputs) if (!output.isFinished) output.label(cause);
    this.note("Notices and the settings' sources come at a reply's end, so this one has none.");
  }

  #showReceived() {
    if (this.#part("exchange").open) this.#part("received").textContent = this.#received.join("\n");
  }

  showSeed(seed) {
    if (this.#hasSeed) return;
    this.#hasSeed = true;
    const about = this.#part("about");
    about.append("Sampled with the seed ");
    add(about, "span", seed, "seed");
    about.append(" ");
    const button = Object.assign(add(about, "button", "Use this seed"), { type: "button" });
    button.addEventListener("click", () => {
      const field = byId("request").elements.seed;
      field.value = seed;
      field.focus();
    });
  }

  #showSettings(settings) {
    for (const [name, { value, source }] of Object.entries(settings)) {
      const matters = source !== "default" || ALWAYS_SHOWN.includes(name) || (name === "seed" && value !== null);
      const row = add(this.#part("explanation").querySelector("tbody"), "tr");
      row.classList.toggle("default", source === "default");
      row.classList.toggle("minor", !matters);
      // With echo, the server takes prompt_logprobs from logprobs.
      const origin = name === "prompt_logprobs" && !this.#request.body.includes(`\n  "${name}"`) ? "logprobs" : name;
      const isOurs = source === "request" && this.#request.added.includes(origin);
      for (const cell of [name, show(value), isOurs ? "this page" : source]) add(row, "td", cell);
    }
    this.#part("explanation").hidden = false;
  }
}

// For a Whisper: from the form to a request with a recording, and its transcript on the page.

import { add, addCopy, byId } from "./dom.js";
import { ReplyView } from "./reply.js";
import { FieldError, typedMembers } from "./request.js";

const megabytes = (bytes) => `${Number((bytes / 2 ** 20).toPrecision(3))} MB`;

export function clock(seconds) {
  const hundredths = Math.round(seconds * 100);
  return `${Math.floor(hundredths / 6000)}:${((hundredths % 6000) / 100).toFixed(2).padStart(5, "0")}`;
}

/** Keeps the user's choice, since the model is asked for again and again. */
export function showSpeechModel({ languages, mostBytes, mostSeconds }) {
  const select = byId("language"), entries = Object.entries(languages).sort(([, a], [, b]) => a.localeCompare(b));
  if (entries.map(([code]) => code).join() !== [...select.options].slice(1).map((option) => option.value).join()) {
    select.length = 1;
    for (const [code, name] of entries) select.add(new Option(name[0].toUpperCase() + name.slice(1), code));
  }
  const length = mostSeconds % 60 ? `${mostSeconds} seconds` : `${mostSeconds / 60} minutes`;
  byId("file-limits").textContent = `Sound or video, up to ${megabytes(mostBytes)} and ${length}.`;
}

export async function readSpeechRequest({ mostBytes }) {
  const [file] = byId("file").files, timestamps = byId("timestamps").value;
  if (!file) throw new FieldError(byId("file"), "There is no recording. Choose a file, or drop one on the page.");
  if (file.size > mostBytes) {
    const problem = `The file has ${megabytes(file.size)}, and the server's limit is ${megabytes(mostBytes)}`;
    throw new FieldError(byId("file"), `${problem} (--max-upload-bytes). Compress or split it.`);
  }
  // Otherwise fetch would fail as it does when the server is gone.
  await file.slice(0, 1).arrayBuffer().catch(() => {
    throw new FieldError(byId("file"), `Cannot read ${file.name}: it is a folder, or has changed. Choose a file again.`);
  });
  // A form's field holds a text without JSON's quotes.
  const fields = [...typedMembers()].map(([name, json]) => [name, json.startsWith('"') ? JSON.parse(json) : json]);
  if (fields.some(([name]) => name === "response_format")) {
    throw new FieldError(byId("others"), "The page chooses response_format itself, from Timestamps. Remove it.");
  }
  const forDisplay = [["stream", "true"], ["explain", "true"]];
  if (timestamps) forDisplay.push(["response_format", "verbose_json"]);
  fields.push(...forDisplay.filter(([name]) => !fields.some(([given]) => given === name)));
  const chosen = { language: byId("language").value, prompt: byId("prompt").value, "timestamp_granularities[]": timestamps };
  fields.push(...Object.entries(chosen).filter(([, text]) => text));
  const form = new FormData();
  for (const field of [...fields, ["file", file]]) form.append(...field);
  const body = [...fields, ["file", file.name]].map(([name, text]) => `${name}: ${text}`).join("\n");
  // What the server sets for the page's format is not the user's setting.
  const added = ["logprobs"].filter((name) => !fields.some(([given]) => given === name));
  return { path: `v1/audio/${byId("task").value}`, form, body, fileName: file.name, added, notes: [] };
}

class RecordingView {
  duration = 0;
  #card;

  constructor(parent, name) {
    this.name = name;
    this.#card = addCopy(parent, "recording-template");
    this.#card.querySelector(".text").append("");
  }

  append(chunk) {
    const isLast = chunk.type !== "transcript.text.delta";
    // A reply that is not streamed has it all at once.
    if (chunk.type !== "transcript.text.done") {
      this.#card.querySelector(".text").firstChild.appendData(chunk.delta ?? chunk.text);
      for (const { start, end, text } of chunk.segments ?? []) this.#addRow("segments", start, end, text);
      for (const { start, end, word } of chunk.words ?? []) this.#addRow("words", start, end, word);
    }
    this.duration = chunk.duration ?? chunk.usage?.seconds ?? this.duration;
    this.isFinished = isLast;
    if (!isLast) return this.label(`${clock(chunk.seconds_done)} of ${clock(this.duration)}`);
    const spoken = [...byId("language").options].find((option) => option.value === chunk.languages[0]?.code);
    this.label([spoken?.text, clock(this.duration), !chunk.text && "no speech"].filter(Boolean).join(" · "));
  }

  label(ending) {
    this.#card.querySelector("h2").textContent = `${this.name} · ${ending}`;
  }

  #addRow(table, start, end, text) {
    this.#card.querySelector(`.${table}`).hidden = false;
    const row = add(this.#card.querySelector(`.${table} tbody`), "tr");
    for (const time of [start, end]) add(row, "td", clock(time));
    add(row, "td", text.trim()).dir = "auto";
  }
}

export class TranscriptView extends ReplyView {
  #fileName;

  constructor(parent, request) {
    super(parent, request, false);
    this.#fileName = request.fileName;
  }

  showChunk(chunk) {
    this.outputs[0] ??= new RecordingView(this.element.querySelector(".outputs"), this.#fileName);
    this.outputs[0].append(chunk);
    if (chunk.seed !== undefined) this.showSeed(chunk.seed);
    this.showProvenance(chunk);
  }
}

/** Without this, a browser would leave the page to play the file. */
export function acceptDrops(isWanted) {
  const hasFile = (event) => isWanted() && event.dataTransfer.types.includes("Files");
  addEventListener("dragover", (event) => hasFile(event) && event.preventDefault());
  addEventListener("drop", (event) => {
    if (!hasFile(event)) return;
    event.preventDefault();
    const first = new DataTransfer();
    first.items.add(event.dataTransfer.files[0]);
    byId("file").files = first.files;
    const count = event.dataTransfer.files.length;
    byId("status").textContent = count > 1 ? `The page takes one file at a time, so it took the first of the ${count}.` : "";
  });
}

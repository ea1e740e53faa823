// From the form to a request. Its members stay JSON text, so the server gets each value as it was typed.

import { byId } from "./dom.js";
import { membersOf, objectOf, parse, show } from "./json.js";

const NUMBER = /^([-+]?)0*(\d*)(?:\.(\d*))?(e[-+]?\d+)?$/i;
const OTHERS = '"Other settings"';

export class FieldError extends Error {
  constructor(field, message) {
    super(message);
    this.field = field;
  }
}

const fields = () => [...byId("settings").querySelectorAll("[name]")];

function jsonOf(field) {
  const text = field.value.trim();
  if (field.tagName === "SELECT") return JSON.stringify(text);
  const [, sign, whole, fraction, exponent = ""] = NUMBER.exec(text) ?? [];
  if (sign === undefined || !/^[^e]*\d/i.test(text)) {
    const example = field.inputMode === "decimal" ? "0.5, with a point" : "12";
    throw new FieldError(field, `${field.name} is ${JSON.stringify(text)}, but must be a number, such as ${example}.`);
  }
  // JSON has no +1, 01, .5 or 5.
  return `${sign.replace("+", "")}${whole || 0}${fraction ? `.${fraction}` : ""}${exponent}`;
}

function otherMembers() {
  const box = byId("others"), text = box.value.trim() || "{}";
  const advice = 'Write one object, with straight double quotes and no comma at its end: {"stop": ["."]}';
  try {
    JSON.parse(text);
  } catch {
    throw new FieldError(box, `${OTHERS} is not valid JSON. ${advice}`);
  }
  if (!text.startsWith("{")) throw new FieldError(box, `${OTHERS} is not a JSON object. ${advice}`);
  return membersOf(text);
}

export function typedMembers() {
  const filled = fields().filter((field) => field.value.trim());
  const members = new Map(filled.map((field) => [field.name, jsonOf(field)]));
  const refusal = (message) => new FieldError(byId("others"), message);
  for (const [name, text] of otherMembers()) {
    if (name === "prompt" || name === "messages") {
      throw refusal(`${OTHERS} has ${name}, but the page sends the text in its own box. Remove ${name}.`);
    }
    if (members.has(name) && show(parse(members.get(name))) !== show(parse(text))) {
      const place = filled.some((field) => field.name === name) ? "in its field" : `earlier in ${OTHERS}`;
      throw refusal(`${name} is ${members.get(name)} ${place}, and ${text} in ${OTHERS}. Remove one of them.`);
    }
    members.set(name, text);
  }
  return members;
}

/** `history` is the chat so far, or null outside a chat. `added` names what the page asks for, to show the reply. */
export function readRequest(history) {
  const prompt = byId("prompt").value, system = byId("system").value, notes = [];
  if (!prompt) throw new FieldError(byId("prompt"), `The ${history ? "message" : "prompt"} is empty. Type one.`);
  const members = typedMembers();
  const forDisplay = { stream: true, explain: true };
  if (byId("wants-tokens").checked) forDisplay.logprobs = history ? true : 0;
  const added = Object.keys(forDisplay).filter((name) => !members.has(name));
  for (const name of added) members.set(name, JSON.stringify(forDisplay[name]));
  if (history) {
    const opening = system ? [{ role: "system", content: system }] : [];
    members.set("messages", JSON.stringify([...opening, ...history, { role: "user", content: prompt }]));
  } else {
    members.set("prompt", JSON.stringify(prompt));
    if (system) notes.push("The system message was not sent, since Chat is off.");
  }
  return { path: history ? "v1/chat/completions" : "v1/completions", body: objectOf(members), prompt, added, notes };
}

/** The filled field whose setting comes first in a message from the server. */
export function fieldNamedIn(message) {
  const named = new Map(fields().filter((field) => field.value.trim()).map((field) => [field.name, field]));
  for (const [name] of membersOf(byId("others").value.trim())) named.set(name, byId("others"));
  return named.get(message.match(/\w+/g)?.find((word) => named.has(word)));
}

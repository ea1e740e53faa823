// The calls to the server, with its key, and their failures in our own words.

import { parse } from "./json.js";

// From this file's address, so that a proxy's prefix stays. fetch refuses an address with a user and password.
const ROOT = Object.assign(new URL("..", import.meta.url), { username: "", password: "" });
const KEY_NAME = `samewise key ${ROOT.pathname}`;
const CUT_OFF = "The connection broke before the reply's end. Check that the server still runs, and send again.";

export class KeyError extends Error {}

let key = "";
try {
  key = sessionStorage.getItem(KEY_NAME) ?? "";
} catch {
  // The browser forbids storage, so each visit asks for the key.
}

export function setKey(text) {
  key = text;
  try {
    sessionStorage.setItem(KEY_NAME, text);
  } catch {
    // As above.
  }
}

async function call(path, options = {}) {
  // The browser writes a form's type itself, with the boundary.
  const headers = options.body instanceof FormData ? {} : { "Content-Type": "application/json" };
  // A header holds bytes, and the server reads them as UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(new URL(path, ROOT), { ...options, headers, cache: "no-store" }).catch(() => {
    throw new Error(`Cannot reach the server at ${ROOT.host}. Check that it runs, and send again.`);
  });
  if (response.status === 401) throw new KeyError(key && "The server refused that API key.");
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  throw new Error(error?.message ?? error ?? `The server, or a proxy before it, answered with status ${response.status}.`);
}

async function textOf(response) {
  return response.text().catch(() => Promise.reject(new Error(CUT_OFF)));
}

function read(text) {
  try {
    return parse(text);
  } catch {
    throw new Error(`What answered at ${ROOT.host} is not samewise: its reply is not JSON. Check any proxy.`);
  }
}

export async function fetchModel() {
  const info = read(await textOf(await call("info")));
  const speech = info.languages && {
    languages: info.languages,
    mostBytes: info.max_upload_bytes,
    mostSeconds: info.max_audio_seconds,
  };
  return { name: info.model_id, chats: info.has_chat_template && !speech, speech };
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const part = await reader.read().catch(() => ({ done: true }));
    if (part.done) throw new Error(CUT_OFF);
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      yield event.slice("data: ".length);
    }
  }
}

/** Each chunk of the reply, with its JSON text. A reply that is not streamed is one chunk. */
export async function* generate({ path, body, form }, signal) {
  const response = await call(path, { method: "POST", body: form ?? body, signal });
  const streams = response.headers.get("content-type")?.startsWith("text/event-stream");
  for await (const text of streams ? eventsOf(response) : [await textOf(response)]) {
    const chunk = read(text);
    if (chunk.error) throw new Error(chunk.error.message);
    yield [chunk, text];
  }
}

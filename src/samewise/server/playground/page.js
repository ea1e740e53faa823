// The page's state: the model, the conversation, and the request that runs.

import { KeyError, fetchModel, generate, setKey } from "./api.js";
import { add, byId } from "./dom.js";
import { ReplyView } from "./reply.js";
import { FieldError, fieldNamedIn, readRequest } from "./request.js";
import { TranscriptView, acceptDrops, clock, readSpeechRequest, showSpeechModel } from "./speech.js";

const BUSY_MILLISECONDS = 20;
const NEW_CHAT = Symbol("Why a request was stopped");
const prompt = byId("prompt"), chat = byId("chat");
const turns = []; // Each has its element, the user's message and the answer.
let model = null;
let running = null;
let isAboutToScroll = false;

function showMode() {
  prompt.placeholder = chat.checked ? "Enter sends, and Shift+Enter starts a line" : "Ctrl+Enter generates";
  byId("request").classList.toggle("speech", Boolean(model?.speech));
  byId("others").placeholder = model?.speech ? '{"condition_on_prev_tokens": true}' : '{"stop": ["."]}';
  if (!model?.speech) return;
  showSpeechModel(model.speech);
  chat.checked = false;
  byId("request").elements.n.value = ""; // A recording gets one transcript, so the field is hidden.
  Object.assign(prompt, { placeholder: "A text that the speech seems to follow, for its names and its style", rows: 1 });
}

function showControls() {
  // A disabled button would drop the keyboard's focus.
  const hadFocus = [byId("stop"), byId("take-back")].includes(document.activeElement);
  byId("generate").ariaDisabled = Boolean(running);
  byId("stop").disabled = !running;
  byId("take-back").disabled = Boolean(running) || !turns.length;
  chat.disabled = Boolean(running);
  if (hadFocus) prompt.focus();
}

function clearError() {
  byId("error").hidden = true;
  for (const field of document.querySelectorAll("[aria-invalid]")) field.ariaInvalid = null;
}

function showError(error, field = error.field) {
  if (error instanceof KeyError) return askForKey(error.message);
  Object.assign(byId("error"), { textContent: error.message, hidden: false });
  if (field) Object.assign(field, { ariaInvalid: true }).focus({ preventScroll: true });
  byId("error").scrollIntoView({ block: "nearest" });
}

function askForKey(refusal) {
  const wasAsking = !byId("login").hidden;
  byId("login").hidden = false;
  byId("request").hidden = true;
  Object.assign(byId("key-error"), { textContent: refusal, hidden: !refusal });
  if (!wasAsking) byId("key").focus();
}

/** The server may have been started again, with another model or key. */
async function refreshModel() {
  let found;
  try {
    found = await fetchModel();
  } catch (error) {
    byId("model").textContent = error instanceof KeyError ? "" : "not connected";
    throw error;
  }
  byId("model").textContent = found.name;
  document.title = `${found.name} · samewise`;
  const isAnotherKind = found.chats !== model?.chats;
  if (isAnotherKind && !running && !turns.length) chat.checked = found.chats;
  model = found;
  showMode();
  if (byId("login").hidden) return;
  byId("login").hidden = true;
  byId("request").hidden = false;
  byId("key").value = "";
  prompt.focus();
}

/** Keeps the composer in view while the conversation grows above it, unless the user has scrolled away. */
function followComposer() {
  if (!chat.checked || isAboutToScroll || byId("composer").getBoundingClientRect().top > innerHeight) return;
  isAboutToScroll = true;
  requestAnimationFrame(() => {
    isAboutToScroll = false;
    byId("composer").scrollIntoView({ block: "nearest" });
  });
}

async function stream(request, reply, signal) {
  let ending = "failed", lastPause = performance.now();
  try {
    for await (const [chunk, json] of generate(request, signal)) {
      signal.throwIfAborted();
      followComposer();
      reply.append(chunk, json);
      // Chunks that have piled up would otherwise keep the browser from hearing Stop.
      if (performance.now() - lastPause > BUSY_MILLISECONDS && !document.hidden) {
        await new Promise((resume) => setTimeout(resume));
        lastPause = performance.now();
      }
    }
    ending = null;
  } catch (error) {
    if (reply.outputs.length && !signal.aborted) refreshModel().catch(() => {}); // The server may be gone.
    if (error instanceof KeyError || reply.outputs.length) throw error;
    throw new FieldError(fieldNamedIn(error.message), error.message);
  } finally {
    followComposer();
    reply.end(ending && signal.aborted ? "stopped" : ending);
    if (!reply.outputs.length) reply.element.remove();
  }
}

async function complete(signal) {
  const request = readRequest(null);
  byId("result").replaceChildren();
  const reply = new ReplyView(byId("result"), request, true);
  await stream(request, reply, signal);
  if (model?.chats) reply.note("Chat is off, so the prompt went to this chat model without its template.");
  return reply;
}

async function transcribe(signal) {
  const request = await readSpeechRequest(model.speech);
  byId("result").replaceChildren();
  const reply = new TranscriptView(byId("result"), request);
  await stream(request, reply, signal);
  return reply;
}

function amountOf(reply) {
  if (reply instanceof TranscriptView) return `${clock(reply.outputs[0].duration)} of sound`;
  const count = reply.outputs.reduce((sum, output) => sum + output.tokens.count, 0);
  return count ? `${count} token${count > 1 ? "s" : ""}` : "Done";
}

async function converse(signal) {
  const history = turns.flatMap(({ message, answer }) => [
    { role: "user", content: message },
    { role: "assistant", content: answer },
  ]);
  const request = readRequest(history);
  const element = add(byId("transcript"), "div", "", "turn");
  add(element, "p", request.prompt, "message").dir = "auto";
  const reply = new ReplyView(element, request, false);
  prompt.value = "";
  byId("composer").scrollIntoView({ block: "nearest" });
  try {
    await stream(request, reply, signal);
    return reply;
  } finally {
    // The transcript holds just what the next request will send. "New chat" may have emptied it meanwhile.
    if (element.isConnected && reply.outputs.length) {
      turns.push({ element, message: request.prompt, answer: reply.outputs[0].text });
      if (reply.outputs.length > 1) reply.note("The chat goes on with the first of these answers.");
    } else if (element.isConnected) {
      returnToComposer({ element, message: request.prompt });
    }
  }
}

function returnToComposer({ element, message }) {
  element.remove();
  prompt.value = [message, prompt.value].filter(Boolean).join("\n");
}

async function send() {
  const { signal } = (running = new AbortController());
  const start = performance.now(), status = byId("status");
  refreshModel().catch(() => {}); // The request itself will fail in the same way, and say so.
  clearError();
  showControls();
  status.textContent = model?.speech ? "Transcribing…" : "Generating…";
  try {
    const reply = await (model?.speech ? transcribe : chat.checked ? converse : complete)(signal);
    const seconds = ((performance.now() - start) / 1000).toFixed(2);
    status.textContent = `${amountOf(reply)} in ${seconds} s`;
  } catch (error) {
    status.textContent = signal.aborted && signal.reason !== NEW_CHAT ? "Stopped" : "";
    if (!signal.aborted) showError(error);
  }
  running = null;
  showControls();
}

byId("request").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) byId("status").textContent = "Still generating. Wait, or press Stop.";
  else send();
});

byId("request").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.isComposing) return; // An input method confirms its word with Enter.
  if (event.ctrlKey || event.metaKey || (event.target === prompt && chat.checked && !event.shiftKey)) {
    event.preventDefault();
    byId("request").requestSubmit();
  }
});

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  refreshModel().then(clearError, (error) => {
    askForKey(error.message || "The API key is empty. Type it.");
    byId("key").select();
  });
});

byId("new-chat").addEventListener("click", () => {
  running?.abort(NEW_CHAT);
  turns.length = 0;
  byId("transcript").replaceChildren();
  byId("status").textContent = "";
  clearError();
  showControls();
  prompt.focus();
});

byId("take-back").addEventListener("click", () => {
  returnToComposer(turns.pop());
  byId("status").textContent = "";
  showControls();
  prompt.focus();
});

byId("stop").addEventListener("click", () => running?.abort());
addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && running?.abort());
chat.addEventListener("change", showMode);
// Whoever starts the server again does so in another window.
addEventListener("focus", () => refreshModel().catch(() => {}));
acceptDrops(() => model?.speech);

showMode();
refreshModel().catch(showError);

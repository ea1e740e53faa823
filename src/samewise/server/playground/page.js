// Everything from the server reaches the page through textContent, never as markup.
const byId = (id) => document.getElementById(id);
const ALWAYS_SHOWN = ["max_tokens", "do_sample", "num_beams"];
// Without the address's own user and password, which fetch refuses.
const route = (path) => new URL(path, location.origin + location.pathname);
let running = null;

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function readRequest() {
  const body = {};
  for (const field of byId("settings").querySelectorAll("[name]")) {
    if (field.value !== "") body[field.name] = field.type === "number" ? Number(field.value) : field.value;
  }
  try {
    Object.assign(body, JSON.parse(byId("others").value.trim() || "{}"));
  } catch (error) {
    throw new Error(`The other settings are not JSON: ${error.message}`);
  }
  // So that the beams stand side by side.
  if (body.num_beams > 1) body.n ??= body.num_beams;
  Object.assign(body, { stream: true, explain: true });
  const prompt = byId("prompt").value;
  if (!byId("chat").checked) return ["v1/completions", { ...body, prompt, logprobs: 0 }];
  return ["v1/chat/completions", { ...body, messages: [{ role: "user", content: prompt }], logprobs: true }];
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      yield JSON.parse(event.slice("data: ".length));
    }
  }
  throw new Error("The server closed the stream before its end.");
}

function cardFor(index) {
  const cards = byId("outputs");
  while (cards.children.length <= index) {
    const card = add(cards, "article");
    add(card, "h2", `Sequence ${cards.children.length}`);
    add(card, "p", "", "text");
    add(card, "div", "", "tokens");
    add(card, "p", "Darker tokens were less likely.", "key");
  }
  return cards.children[index];
}

function showChoice(choice) {
  const [title, text, tokens] = cardFor(choice.index).children;
  text.append(choice.text ?? choice.delta.content);
  const { content, tokens: spelt, token_logprobs: logprobs } = choice.logprobs;
  const scored = content ?? spelt.map((token, i) => ({ token, logprob: logprobs[i] }));
  for (const { token, logprob } of scored) {
    const span = add(tokens, "span", token.replaceAll("\n", "↵\n"));
    span.style.setProperty("--doubt", 1 - Math.exp(logprob));
    span.title = `${(100 * Math.exp(logprob)).toFixed(1)}%`;
  }
  if (choice.score !== undefined) title.textContent = `Beam ${choice.index + 1} · score ${choice.score.toFixed(4)}`;
  if (choice.finish_reason) title.append(choice.finish_reason === "length" ? " · cut by max_tokens" : " · ended");
  return scored.length;
}

function showRemarks({ notices, settings }) {
  for (const notice of notices) add(byId("notices"), "li", notice);
  for (const [name, { value, source }] of Object.entries(settings)) {
    const matters = source !== "default" || ALWAYS_SHOWN.includes(name) || (name === "seed" && value !== null);
    const row = add(byId("sources"), "tr", "", `${source} ${matters ? "" : "minor"}`);
    for (const cell of [name, JSON.stringify(value), source]) add(row, "td", cell);
  }
  byId("explanation").hidden = false;
}

async function generate() {
  const [path, body] = readRequest();
  const start = performance.now();
  const headers = { "Content-Type": "application/json" };
  const response = await fetch(route(path), { method: "POST", headers, body: JSON.stringify(body), signal: running.signal });
  let count = 0;
  for await (const chunk of response.ok ? eventsOf(response) : [await response.json()]) {
    if (chunk.error) throw new Error(chunk.error.message ?? chunk.error);
    for (const choice of chunk.choices) count += showChoice(choice);
    if (chunk.settings) showRemarks(chunk);
  }
  return `${count} tokens in ${((performance.now() - start) / 1000).toFixed(2)} s`;
}

byId("request").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return;
  running = new AbortController();
  for (const id of ["outputs", "notices", "sources"]) byId(id).replaceChildren();
  byId("error").hidden = byId("explanation").hidden = byId("generate").disabled = true;
  byId("stop").disabled = false;
  byId("status").textContent = "Generating…";
  try {
    byId("status").textContent = await generate();
  } catch (error) {
    byId("status").textContent = running.signal.aborted ? "Stopped" : "";
    Object.assign(byId("error"), { textContent: error.message, hidden: running.signal.aborted });
  }
  running = null;
  byId("generate").disabled = false;
  byId("stop").disabled = true;
});
byId("stop").addEventListener("click", () => running?.abort());
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("request").requestSubmit();
});
fetch(route("v1/models"))
  .then((response) => response.json())
  .then(({ data }) => (byId("model").textContent = data[0].id));

// An AG-UI client with no library. All text reaches the page through textContent, never as HTML.
const $ = (id) => document.getElementById(id);

// Customers read these. What went wrong in detail is in the server's log.
const NOTICES = {
  401: "Please sign in again.",
  413: "That message is too long. Please shorten it.",
  denied: "Sorry, we cannot help with that.",
  unfinished: "Your last message has no answer yet.",
  failed: "Sorry, something went wrong on our side.",
  cut: "We have lost the connection.",
  unsent: "That has not reached us. Please try again.",
  movedOn: "That was not sent, because this chat has moved on in another tab.",
};

let user, threadId; // they are in the address, so each tab has its own, and keeps them on a reload
let messages = [], interrupts = [], notice = {};
let connection; // the request under way, if there is one
let unsent; // a message that the server has yet to show us

// Drawing

function element(className, text) {
  return Object.assign(document.createElement("div"), { className, textContent: text });
}

// Touches only what has changed, so that a selection stays.
function showLines(panel, lines) {
  lines.forEach(([className, text], place) => {
    const old = panel.children[place];
    if (!old) panel.append(element(className, text));
    else if (old.className !== className || !text.startsWith(old.textContent)) old.replaceWith(element(className, text));
    else if (text !== old.textContent) old.firstChild.appendData(text.slice(old.textContent.length));
  });
  while (panel.children.length > lines.length) panel.lastChild.remove();
}

function draw() {
  const scroller = $("scroller"), focused = document.activeElement;
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 4;
  const results = new Map(messages.map((message) => [message.toolCallId, message]));
  const mark = (result) => (!result ? "…" : result.metadata.isError ? "✗" : "✓");
  showLines($("messages"), messages.flatMap(({ role, content, toolCalls = [] }) => [
    ...(role !== "tool" && content ? [[role, content]] : []),
    ...toolCalls.map((call) => ["call", `${mark(results.get(call.id))} ${call.function.name}`]),
  ]));
  showLines($("calls"), interrupts.map(({ metadata }) => {
    const lines = Object.entries(metadata.arguments).map(([k, v]) => `  ${k}: ${JSON.stringify(v)}`);
    return ["", [metadata.name, ...lines].join("\n")];
  }));
  showLines($("status"), notice.text ? [["", notice.text]] : []);
  $("notice").className = !notice.text ? "" : notice.text.endsWith("…") ? "progress" : "warning";
  $("retry").hidden = !notice.retry;
  $("approval").hidden = !interrupts.length;
  $("prompt").readOnly = Boolean(connection?.isSending);
  // Not `disabled`, which would drop the keyboard's focus.
  for (const id of ["send", "retry", "approve", "reject"]) $(id).ariaDisabled = Boolean(connection);
  $("stop").ariaDisabled = !connection;
  if (focused.closest("[hidden]")) $("prompt").focus();
  if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

function notify(text, retry) {
  notice = { text, retry };
  draw();
}

function light(panel, state) {
  for (const box of panel.children) {
    box.ariaCurrent = box.dataset.state === state;
    box.offsetWidth; // applies the style now, so that the light has something to fade from
  }
}

async function loadStages() {
  const stages = await (await fetch("stages")).json();
  $("stages").replaceChildren(...Object.entries(stages).map(([stage, exits]) => {
    const box = element("", stage);
    box.dataset.state = stage;
    box.append(...exits.map((exit) => element("exit", exit)));
    return box;
  }));
}

// The server's events

function reply(id) {
  if (messages.at(-1)?.id !== id) messages.push({ id, role: "assistant", content: "" });
  return messages.at(-1);
}

const timesSaid = (text) => messages.filter((m) => m.role === "user" && m.content === text).length;

function markSent() {
  if ($("prompt").value === unsent.message.content) setDraft("");
  unsent = undefined;
  connection.isSending = false;
  if (!connection.isStopped) notice = {};
}

const handlers = {
  MESSAGES_SNAPSHOT(event) {
    messages = event.messages;
    interrupts = []; // the stream's last event has those that still wait
    if (unsent && timesSaid(unsent.message.content) > unsent.timesSaid) markSent();
  },
  TEXT_MESSAGE_CONTENT: (event) => (reply(event.messageId).content += event.delta),
  TOOL_CALL_START({ parentMessageId, toolCallId, toolCallName }) {
    (reply(parentMessageId).toolCalls ??= []).push({ id: toolCallId, function: { name: toolCallName } });
  },
  TOOL_CALL_RESULT: (event) => messages.push({ ...event, id: event.messageId, role: "tool" }),
  STATE_SNAPSHOT({ snapshot }) {
    light($("stages"), snapshot.stage);
    light($("loop"), snapshot.machine);
  },
  RUN_FINISHED({ outcome }) {
    interrupts = outcome.interrupts ?? [];
    if (outcome.type === "cancelled") return (notice = { text: "Stopped." });
    if (connection.isSending) markSent(); // a hook has changed its text
    if (connection.isStopped) notice = { text: "It was too late to stop that." };
  },
};

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const frames = (rest + read.value).split("\n\n");
    rest = frames.pop();
    yield frames.filter((frame) => frame.startsWith("data: ")).map((frame) => JSON.parse(frame.slice(6)));
  }
}

// Requests

function post(path, body, signal) {
  return fetch(`agent/${path}`, {
    method: "POST",
    headers: { "Content-Type": "application/json", "X-Demo-User": user },
    body: JSON.stringify({ threadId, ...body }),
    signal,
  });
}

// Shows a request's events. It returns the fault, as a status or a key of NOTICES, if there is one.
async function stream(path, body, signal) {
  if (!$("stages").children.length) await loadStages();
  const response = await post(path, body, signal);
  if (!response.ok) return response.status;
  if (connection.isStopped) cancel(); // Stop came first, when there was no run to stop
  else if (notice.text === "Sending…") notice = {};
  for await (const batch of events(response)) {
    for (const event of batch) {
      if (event.type === "RUN_ERROR") return event.code;
      handlers[event.type]?.(event);
      if (event.type === "RUN_FINISHED") return;
    }
    draw();
  }
  return "cut";
}

// Sending a request again is safe: the server adds nothing twice, and finishes what was left.
async function follow(path, body, { isSending, text, retry } = {}) {
  connection?.abort();
  const { signal } = (connection = Object.assign(new AbortController(), { isSending }));
  notify(text, retry);
  const fault = await stream(path, body, signal).catch(() => (connection?.isSending ? "unsent" : "cut"));
  if (signal.aborted) return;
  connection = undefined;
  if (fault === 409) return follow("connect", {}, { text: NOTICES.movedOn, retry: unsent && send });
  if (!fault || (fault === "unfinished" && notice.retry)) return draw();
  let again = () => follow(path, body);
  if (unsent && path === "") again = send;
  else if (path === "connect" && ["unfinished", "failed"].includes(fault)) again = answerAgain;
  notify(NOTICES[fault] ?? NOTICES.failed, again);
}

function run(input, options) {
  $("scroller").scrollTop = $("scroller").scrollHeight;
  follow("", { runId: crypto.randomUUID(), messages: [], ...input }, { text: "Sending…", ...options });
}

// The text stays in its box until the server has it, so nothing looks sent that is not.
function send() {
  const content = $("prompt").value;
  if (connection || !content.trim()) return;
  if (unsent?.message.content !== content) {
    unsent = { message: { id: crypto.randomUUID(), role: "user", content }, timesSaid: timesSaid(content) };
  }
  run({ messages: [unsent.message] }, { isSending: true });
}

function answerAgain() {
  run({ messages: [messages.findLast(({ role }) => role === "user")] });
}

function decide(approved) {
  if (connection) return;
  unsent = undefined;
  run({ resume: interrupts.map(({ id }) => ({ interruptId: id, status: "resolved", payload: { approved } })) });
}

async function cancel() {
  const stopped = connection;
  const response = await post("cancel", {}).catch(() => {});
  if (stopped === connection && ![202, 404].includes(response?.status)) notify("We could not stop it. Press Stop again.");
}

function stop() {
  if (!connection) return;
  connection.isStopped = true;
  notify("Stopping…");
  cancel();
}

function setDraft(text) {
  if ($("prompt").value !== text) $("prompt").value = text;
  sessionStorage[location.hash] = text;
}

function open() {
  const address = new URLSearchParams(location.hash.slice(1));
  user = $("user").value = address.get("user") || "customer-1";
  threadId = address.get("chat") || crypto.randomUUID();
  history.replaceState(null, "", `#${new URLSearchParams({ user, chat: threadId })}`);
  [messages, interrupts, unsent] = [[], [], undefined];
  setDraft(sessionStorage[location.hash] ?? "");
  follow("connect", {});
}

// The controls

$("compose").onsubmit = (event) => {
  event.preventDefault();
  send();
};
$("prompt").oninput = () => setDraft($("prompt").value);
$("approve").onclick = () => decide(true);
$("reject").onclick = () => decide(false);
$("retry").onclick = () => connection || notice.retry();
$("stop").onclick = stop;
$("user").onchange = () => (location.hash = new URLSearchParams({ user: $("user").value, chat: threadId }));
$("new").onclick = () => (location.hash = new URLSearchParams({ user }));
onhashchange = open;

// A double-click on a button is one click, whatever has come under the pointer in between.
let pressed;
onmousedown = (event) => {
  if (event.detail === 1) pressed = event.target.closest("button");
  else if (pressed) event.preventDefault();
};
addEventListener("click", (event) => {
  if (!event.target.closest("button")) return;
  $("prompt").focus();
  if (event.detail > 1) {
    event.preventDefault();
    event.stopPropagation();
  }
}, { capture: true });

open();
$("prompt").focus();

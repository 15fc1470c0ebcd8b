// An AG-UI client with no library. All text reaches the page through textContent, never as HTML.
const $ = (id) => document.getElementById(id);
let messages = [], interrupts = [], connection, lastRequest;

function element(className, text) {
  return Object.assign(document.createElement("div"), { className, textContent: text });
}

function draw() {
  const results = new Map(messages.map((message) => [message.toolCallId, message]));
  const mark = (result) => (!result ? "…" : result.metadata.isError ? "✗" : "✓");
  $("messages").replaceChildren(...messages.flatMap(({ role, content, toolCalls = [] }) => [
    ...(role !== "tool" && content ? [element(role, content)] : []),
    ...toolCalls.map((call) => element("call", `${mark(results.get(call.id))} ${call.function.name}`)),
  ]));
  $("calls").replaceChildren(...interrupts.map(({ metadata }) => {
    const lines = Object.entries(metadata.arguments).map(([k, v]) => `  ${k}: ${JSON.stringify(v)}`);
    return element("", [metadata.name, ...lines].join("\n"));
  }));
  $("approval").hidden = !interrupts.length;
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

function light(panel, state) {
  for (const box of panel.children) {
    box.ariaCurrent = box.dataset.state === state;
    box.offsetWidth; // applies the style now, so that the light has something to fade from
  }
}

function notify(text, canRetry = false) {
  $("notice").hidden = !text;
  $("notice").firstChild.textContent = text;
  $("retry").hidden = !canRetry;
}

function reply(id) {
  if (messages.at(-1)?.id !== id) messages.push({ id, role: "assistant", content: "" });
  return messages.at(-1);
}

const handlers = {
  MESSAGES_SNAPSHOT: (event) => (messages = event.messages),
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
    if (outcome.type === "cancelled") notify("Stopped.");
  },
  RUN_ERROR: (event) => notify(event.message, true),
};

function post(path, body, signal) {
  return fetch(`agent/${path}`, {
    method: "POST",
    headers: { "Content-Type": "application/json", "X-Demo-User": $("user").value },
    body: JSON.stringify({ threadId: localStorage.thread, ...body }),
    signal,
  });
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const frames = (rest + read.value).split("\n\n");
    rest = frames.pop();
    yield frames.filter((frame) => frame.startsWith("data: ")).map((frame) => JSON.parse(frame.slice(6)));
  }
}

function setBusy(busy) {
  $("send").hidden = $("send").disabled = busy;
  $("stop").hidden = !busy;
}

async function follow(path, body, notice = "") {
  connection?.abort();
  const { signal } = (connection = new AbortController());
  interrupts = [];
  notify(notice);
  setBusy(true);
  draw();
  try {
    const response = await post(path, body, signal);
    // Another tab may have moved on. The same request would be refused again, so catch up.
    if (response.status === 409) return open("This chat has moved on, so that was not sent.");
    if (!response.ok) throw new Error(`The server answered ${response.status}.`);
    let last;
    for await (const batch of events(response)) {
      for (last of batch) handlers[last.type]?.(last);
      draw();
    }
    if (!["RUN_FINISHED", "RUN_ERROR"].includes(last?.type)) throw new Error("The connection was cut.");
  } catch (error) {
    if (signal.aborted) return;
    notify(error.message, true);
  }
  setBusy(false);
}

function run(input) {
  lastRequest = { runId: crypto.randomUUID(), messages: [], ...input };
  follow("", lastRequest);
}

function open(notice) {
  messages = [];
  lastRequest = undefined;
  follow("connect", {}, notice);
}

$("compose").onsubmit = (event) => {
  event.preventDefault();
  const message = { id: crypto.randomUUID(), role: "user", content: $("prompt").value };
  $("prompt").value = "";
  messages.push(message);
  run({ messages: [message] });
};
$("approval").onsubmit = (event) => {
  event.preventDefault();
  const payload = { approved: event.submitter.value === "approve" };
  run({ resume: interrupts.map(({ id }) => ({ interruptId: id, status: "resolved", payload })) });
};
// Sending a request again is safe: the server adds nothing twice, and finishes what was left.
$("retry").onclick = () => {
  const prompt = messages.findLast(({ role }) => role === "user");
  if (lastRequest || prompt) run(lastRequest ?? { messages: [prompt] });
  else open();
};
$("stop").onclick = () => post("cancel", {});
$("user").onchange = () => {
  localStorage.user = $("user").value;
  open();
};
$("new").onclick = () => {
  localStorage.thread = crypto.randomUUID();
  open();
};

localStorage.thread ??= crypto.randomUUID();
$("user").value = localStorage.user ?? "customer-1";
setBusy(true);
const stages = await (await fetch("stages")).json();
for (const [stage, exits] of Object.entries(stages)) {
  const box = $("stages").appendChild(element("", stage));
  box.dataset.state = stage;
  box.append(...exits.map((exit) => element("exit", exit)));
}
open();

// Drives the official client, alone or behind CopilotKit.
// Each line of input is a run; each line of output is what came of it.
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";

const [address, kind] = process.argv.slice(2);
const tabs = {};
const print = console.log;
let complaints = [];
console.log = console.info = () => {};
console.warn = console.error = (...words) => complaints.push(words.join(" "));

class StoppableAgent extends HttpAgent {
  abortRun() {
    const headers = { ...this.headers, "Content-Type": "application/json" };
    const body = JSON.stringify({ threadId: this.threadId });
    fetch(`${this.url}cancel`, { method: "POST", headers, body }).catch(console.error);
    super.abortRun();
  }
}

const paint = { name: "paint", description: "Paint the page.", parameters: { type: "object" } };

function plain(agent, painted) {
  return {
    agent,
    stop: () => agent.abortRun(),
    async run(resume) {
      const tools = painted ? [paint] : [];
      const { newMessages } = await agent.runAgent({ resume, tools });
      const calls = newMessages.flatMap((message) => message.toolCalls ?? []);
      const mine = calls.filter((call) => call.function.name === "paint");
      for (const { id: toolCallId, function: called } of mine) {
        painted.push(JSON.parse(called.arguments));
        agent.addMessage({ id: randomUUID(), role: "tool", toolCallId, content: "painted" });
      }
      if (mine.length && !agent.pendingInterrupts.length) await this.run();
    },
  };
}

// CopilotKit's core, as its React hooks use it, and its runtime between that and the server.
async function copilotKit(remote, painted) {
  process.env.COPILOTKIT_TELEMETRY_DISABLED = "true";
  const { CopilotKitCore } = await import("@copilotkit/core");
  const { CopilotRuntime } = await import("@copilotkit/runtime/v2");
  const { createCopilotNodeListener } = await import("@copilotkit/runtime/v2/node");
  const runtime = new CopilotRuntime({ agents: { default: remote } });
  const server = createServer(createCopilotNodeListener({ runtime, basePath: "/kit" }));
  await once(server.listen(0, "127.0.0.1"), "listening");
  globalThis.window = { location: { origin: "http://127.0.0.1" } }; // the core connects only in a page
  const core = new CopilotKitCore({ runtimeTransport: "rest" });
  const connected = new Promise((onAgentsChanged) => core.subscribe({ onAgentsChanged }));
  core.subscribe({ onError: ({ error }) => complaints.push(String(error)) });
  core.setRuntimeUrl(`http://127.0.0.1:${server.address().port}/kit`);
  await connected;
  const handler = async (given) => (painted.push(given), "painted");
  if (painted) core.addTool({ name: "paint", description: paint.description, handler });
  const agent = Object.assign(core.getAgent("default"), { threadId: "t" });
  return {
    agent,
    stop: () => core.stopAgent({ agent }),
    run: (resume) =>
      remote.url.endsWith("/connect")
        ? core.connectAgent({ agent })
        : core.runAgent({ agent, resume }),
  };
}

async function open(headers, { paints, stoppable }) {
  const Agent = stoppable ? StoppableAgent : HttpAgent;
  const remote = new Agent({ url: `${address}/`, threadId: "t", headers });
  const painted = paints && [];
  return { remote, painted, ...(await (kind === "kit" ? copilotKit : plain)(remote, painted)) };
}

for await (const line of createInterface({ input: process.stdin })) {
  const { user = "u", tab = user, path = "/", ...step } = JSON.parse(line);
  const { say, keep, edit, resume, onText } = step;
  const headers = { "x-user": user };
  const page = (tabs[tab] ??= await open(headers, step));
  const { agent, painted } = page;
  page.remote.url = address + path;
  if (keep) agent.setMessages(agent.messages.slice(0, keep));
  if (edit) agent.messages.at(-1).content = edit;
  if (say) agent.addMessage({ id: randomUUID(), role: "user", content: say });
  const events = [];
  const actions = {
    drop: page.stop,
    cancel: () =>
      fetch(`${address}/cancel`, {
        method: "POST",
        headers: { ...headers, "content-type": "application/json" },
        body: JSON.stringify({ threadId: "t" }),
      }),
    release: () => fetch(`${address}/../release`, { method: "POST" }),
  };
  let action = actions[onText];
  let thrown = null;
  complaints = [];
  const { unsubscribe } = agent.subscribe({
    onEvent: ({ event }) => void events.push(event),
    onTextMessageContentEvent() {
      action?.();
      action = undefined;
    },
  });
  await page.run(resume).catch((error) => (thrown = String(error)));
  unsubscribe();
  const { messages, state, pendingInterrupts: interrupts } = agent;
  print(JSON.stringify({ events, messages, state, interrupts, painted, thrown, complaints }));
}
process.exit();

// The current event, and the span that is selected. Long text and long lists come a page at a
// time, because laying out megabytes of text would freeze the tab.

const CHARACTERS_A_PAGE = 10_000;
const NOTES_A_PAGE = 10;
let shownSpan;

function drawDetails(cursor) {
  const step = steps[cursor.step];
  const span = spans[cursor.span];
  const inSpan = new Set(span.notes);
  const event = element(
    "article",
    "event",
    element("p", "eyebrow", `Event at ${offset(step.time)} · seq ${step.seq ?? cursor.step}`),
    element("h3", "", step.type),
    element("p", "move", step.source === step.dest ? `in ${step.dest}` : `${step.source} → ${step.dest}`),
    noteList(step.notes.filter((id) => step.span === span.index && !inSpan.has(id))),
  );
  const heading = element("h3", "", element("i", "icon"), element("bdi", "", span.name));
  if (span.kind !== "note") heading.append(badge(span.status));
  const facts = element("dl", "", ...factsOf(span).map(([name, value]) => fact(name, value)));
  const selected = element("article", `span ${span.kind}`, heading, facts, noteList(span.notes));
  if (span.request !== null) selected.append(requestOf(span.request));
  byId("details").replaceChildren(event, selected);
  if (span !== shownSpan) byId("details").scrollTop = 0;
  shownSpan = span;
}

function factsOf(span) {
  const wait = span.first_output === null ? 0 : span.first_output - span.start;
  const facts = { Start: offset(span.start), Duration: lengthOf(span) };
  if (span.kind === "run") facts.Began = dateOf(steps[span.first].at);
  if (span.kind === "message" && wait) facts["First output"] = duration(wait);
  if (span.kind === "tool" && wait >= 0.001) facts["Waited first"] = duration(wait);
  return Object.entries({ ...facts, ...span.facts }).filter(([, value]) => value);
}

function requestOf(index) {
  const { base, summary, changed, parts, messages } = requests[index];
  const news = messages.flatMap((item) => item.notes ?? []);
  const section = element(
    "section",
    "request",
    element("h3", "", base === null ? "The request" : "The request, since the last one"),
    element("p", "eyebrow", `Messages: ${summary}`),
    noteList([...changed, ...news]),
  );
  if (base === null) return section;
  const whole = element("details", "", element("summary", "", "The whole request"));
  const fill = () => whole.append(noteList([...parts, ...messagesOf(index).flat()]));
  whole.addEventListener("toggle", fill, { once: true });
  section.append(whole);
  return section;
}

// The notes of each message. A request has only its changes, so they are made from the first on.
function messagesOf(index) {
  const chain = [];
  for (let at = index; at !== null; at = requests[at].base) chain.push(requests[at].messages);
  const after = (old, items) => [].concat(...items.map((x) => (x.kept ? old.slice(...x.kept) : [x.notes])));
  return chain.reduceRight(after, []);
}

function noteList(ids) {
  return paged(ids.length, NOTES_A_PAGE, "blocks", (from, to) => ids.slice(from, to).map(note));
}

function note(id) {
  const [title, text, style] = notes[id];
  // A cut must not fall between the halves of a surrogate pair.
  const cut = (at) => (text.codePointAt(at - 1) > 0xffff ? at + 1 : at);
  const body = paged(text.length, CHARACTERS_A_PAGE, "characters", (from, to) => [
    element("pre", style, ...pieces(text.slice(cut(from), cut(to)), style)),
  ]);
  return element("div", "block", element("h4", "", element("bdi", "", title)), body);
}

function pieces(text, style) {
  if (style !== "diff") return [text];
  return text.split("\n").map((line) => element(line.startsWith("-") ? "del" : "ins", "", line));
}

function paged(total, size, unit, contents) {
  const body = element("div", "");
  const range = element("span", "");
  const last = Math.max(0, Math.ceil(total / size) - 1);
  let page = 0;
  function turnTo(wanted) {
    page = Math.min(last, Math.max(0, wanted));
    const [from, to] = [page * size, Math.min(total, (page + 1) * size)];
    range.textContent = `${count(from + 1)}–${count(to)} of ${count(total)} ${unit}`;
    body.replaceChildren(...contents(from, to));
  }
  turnTo(0);
  if (last === 0) return body;
  const targets = { First: () => 0, Back: () => page - 1, More: () => page + 1, Last: () => last };
  const buttons = Object.entries(targets).map(([name, target]) =>
    Object.assign(element("button", "", name), { onclick: () => turnTo(target()) }),
  );
  return element("div", "", element("div", "pager", range, ...buttons), body);
}

// Finding rows by anything in them, also in text that is not drawn.

const search = byId("search");
let found = new Set();
let lowered;

function findRows(query) {
  lowered ??= notes.map(([title, text]) => `${title}\n${text}`.toLowerCase());
  const inNote = lowered.map((text) => text.includes(query));
  const own = (span) => [span.name, span.preview, span.status, ...Object.values(span.facts)];
  const sent = (span) => (span.request === null ? [] : requests[span.request].changed);
  return spans.filter(
    (span) =>
      own(span).some((text) => text.toLowerCase().includes(query)) ||
      (span.kind !== "run" && span.kind !== "turn" && [...span.notes, ...sent(span)].some((id) => inNote[id])),
  );
}

// The next row that was found after this one, or with `backward` before it, going round.
function nextFound(index, backward) {
  const all = [...found];
  const next = backward
    ? (all.findLast((span) => span.index < index) ?? all.at(-1))
    : (all.find((span) => span.index > index) ?? all[0]);
  const tally = next ? `${count(all.indexOf(next) + 1)} of ${count(all.length)}` : "none";
  byId("found").textContent = search.value ? tally : "";
  return next;
}

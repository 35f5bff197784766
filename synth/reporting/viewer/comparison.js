// The comparison of the dataset with real photos.

const SERIES_NAMES = ["dataset", "photos"];
const formatYaml = (value) => (Array.isArray(value) ? `[${value.join(", ")}]` : `${value}`);

function createFindingChart({ topic, chart: { axis, counts, swatches } }) {
  if (counts) return createHistogram(topic, createAxis(axis), counts, { names: SERIES_NAMES, normalise: true });
  return swatches.map((colours, index) => createHtml(
    "div",
    { class: "swatches" },
    createHtml("span", {}, SERIES_NAMES[index]),
    colours.map((colour) => createHtml("i", { style: `background:${colour}`, title: colour })),
  ));
}

function createSuggestionBox({ text, changes }) {
  const lines = changes.map(({ key, current, value }) => createHtml(
    "p",
    {},
    createHtml("code", {}, `${key}: `, createHtml("b", {}, formatYaml(value))),
    current !== null && [createHtml("br"), createHtml("span", { class: "muted" }, `now ${formatYaml(current)}`)],
  ));
  return createHtml("div", { class: "suggestion" }, createHtml("p", {}, formatCodeSpans(text)), lines);
}

function createFindingCard(finding) {
  const { topic, text, suggestion } = finding;
  const card = createCard(topic, text, createFindingChart(finding), suggestion && createSuggestionBox(suggestion));
  card.className += suggestion ? " finding gap" : " finding";
  card.firstChild.append(createHtml("span", { class: "status" }, suggestion ? "Gap" : "No gap"));
  return card;
}

function showComparison({ name, frames, findings, notes }) {
  const gapCount = findings.filter((finding) => finding.suggestion).length;
  const summary = `Compared with ${name} (${formatNumber(frames)} photos). Gaps: ${gapCount} of ${findings.length} checks.`;
  getElement("real-summary").textContent = [summary, ...notes].join(" ");
  for (const finding of [...findings].sort((first, second) => !first.suggestion - !second.suggestion)) {
    getElement(finding.chart.swatches ? "colours" : "sizes-and-light").append(createFindingCard(finding));
  }
  getElement("real").hidden = false;
}


// The totals, the class table, and the class filter of the charts and the gallery.

const labelTotals = content.classes.map(({ labels }) => sum(labels));

function showTotals() {
  const { frames, emptyFrames, splits, resolution, resolutions, classes, errors } = content;
  const totals = [
    ["Frames", formatNumber(frames), splits.map(([name, count]) => `${formatNumber(count)} ${name}`).join(", ")],
    ["Labels", formatNumber(sum(labelTotals)), `${(sum(labelTotals) / frames).toFixed(1)} per frame`],
    ["Classes", formatNumber(classes.length)],
    ["Empty frames", formatNumber(emptyFrames), formatPercent(emptyFrames / frames)],
    ["Resolution", resolution.join(" × "), resolutions > 1 && `most frequent of ${formatNumber(resolutions)}`],
  ];
  populateNode(getElement("totals"), {}, totals.map(([name, ...values]) => createHtml(
    "div", {}, createHtml("dt", {}, name), values.map((value) => value && createHtml("dd", {}, value)))));
  const createItem = (text) => createHtml("li", {}, text);
  const errorItem = errors.count && createHtml(
    "li",
    {},
    formatCodeSpans(`Unreadable frames: ${formatNumber(errors.count)}. \`synth check\` lists them.`),
    createHtml("ul", {}, errors.first.map(createItem)),
  );
  populateNode(getElement("warnings"), {}, content.warnings.map(createItem), errorItem);
}

function showClasses() {
  const maxTotal = Math.max(...labelTotals, 1);
  const splits = content.splits.length > 1 ? content.splits.map(([name]) => name) : [];
  const headings = ["Class", "", "Labels", ...splits, "Frames", "Median box"];
  const rows = content.classes.map(({ name, colour, labels, frames, sidePx }, id) => createHtml(
    "tr",
    {},
    createHtml("td", { title: name }, createDot(colour), name),
    createHtml("td", { class: "bar" }, createHtml("div", { style: `width:${(100 * labelTotals[id]) / maxTotal}%` })),
    [labelTotals[id], ...labels.slice(0, splits.length), frames]
      .map((count) => createHtml("td", {}, formatNumber(count))),
    createHtml("td", {}, sidePx && `${Math.round(sidePx)} px`),
  ));
  const header = createHtml("tr", {}, headings.map((text) => createHtml("th", {}, text)));
  populateNode(getElement("classes"), {}, header, rows);
  getElement("per-frame").append(createLabelsPerFrameCard());
}

// `filter` is a class id, ALL or EMPTY.
function applyFilter(filter, pressedButton) {
  for (const button of getElement("filter").children) button.setAttribute("aria-pressed", button === pressedButton);
  const selectedClass = content.classes[filter];
  const cards = filter === EMPTY ? [] : createChartCards((selectedClass ?? content).charts, content.orbit);
  getElement("charts").replaceChildren(...cards);
  getElement("charts-summary").textContent = `${selectedClass?.name ?? "All classes"}, over every frame.`;
  getElement("statistics").hidden = !cards.length;
  showGallery(filter);
}

function showFilter() {
  const options = [[ALL, "All classes"], ...content.classes.map(({ name, colour }, id) => [id, createDot(colour), name])];
  if (content.emptyFrames) options.push([EMPTY, "Empty frames"]);
  for (const [filter, ...label] of options) {
    const button = createHtml("button", { type: "button" }, label);
    button.onclick = () => applyFilter(filter, button);
    getElement("filter").append(button);
  }
  applyFilter(ALL, getElement("filter").firstChild);
}

showTotals();
if (content.real) showComparison(content.real);
showClasses();
setUpGallery();
showFilter();

// The sample of frames, and the dialog that enlarges one.

const ALL = "all";
const EMPTY = "empty";
const gallery = { filter: ALL, frames: [], openIndex: 0 };

function drawLabel(label, [width, height], showNames) {
  const { name, colour } = content.classes[label.class];
  const [left, top, right, bottom] = label.box;
  const isFaded = gallery.filter !== ALL && gallery.filter !== label.class;
  const visible = label.visible === null ? "" : `, ${formatPercent(label.visible)} visible`;
  const fontSize = Math.max(width, height) / 75;
  const isNearEdge = left > width * 0.85;
  return createSvg(
    "g",
    { class: isFaded ? "faded" : "", color: colour },
    createSvg("title", {}, `${name}: ${Math.round(right - left)} × ${Math.round(bottom - top)} px${visible}`),
    label.outline && createSvg("path", { class: "mask", d: label.outline }),
    createSvg("rect", { class: "box", x: left, y: top, width: right - left, height: bottom - top }),
    showNames && createSvg("text", {
      x: isNearEdge ? right : left,
      y: Math.max(top - fontSize / 3, fontSize),
      "font-size": fontSize,
      "text-anchor": isNearEdge ? "end" : "start",
    }, name),
  );
}

function drawFrame(frame, showNames) {
  const [width, height] = frame.resolution;
  const labels = frame.labels.map((label) => drawLabel(label, frame.resolution, showNames));
  return createHtml(
    "span",
    { class: "frame" },
    createHtml("img", { src: frame.image, alt: frame.name, width, height }),
    createSvg("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none" }, labels),
  );
}

const formatCaption = (frame) => `${frame.name} · ${frame.split}`;

function openFrame(index) {
  gallery.openIndex = (index + gallery.frames.length) % gallery.frames.length;
  const frame = gallery.frames[gallery.openIndex];
  const [width, height] = frame.resolution;
  getElement("enlarged").style.width = `min(88vw, 1100px, ${(78 * width) / height}vh)`;
  getElement("enlarged").replaceChildren(drawFrame(frame, true));
  getElement("viewer-caption").textContent = formatCaption(frame);
  if (!getElement("viewer").open) getElement("viewer").showModal();
}

function showGallery(filter = gallery.filter) {
  const split = getElement("split").value;
  const matchesFilter = ({ labels }) =>
    filter === ALL || (filter === EMPTY ? !labels.length : labels.some((label) => label.class === filter));
  gallery.filter = filter;
  gallery.frames = content.gallery.filter((frame) => matchesFilter(frame) && (!split || frame.split === split));
  getElement("gallery").replaceChildren(...gallery.frames.map((frame, index) => {
    const button = createHtml("button", { type: "button" }, drawFrame(frame, false));
    button.onclick = () => openFrame(index);
    return createHtml("figure", {}, button, createHtml("figcaption", {}, formatCaption(frame)));
  }));
  const sampleCount = content.gallery.length;
  const source = sampleCount < content.frames ? `a sample of ${formatNumber(sampleCount)}` : formatNumber(sampleCount);
  getElement("gallery-summary").textContent =
    `Showing ${formatNumber(gallery.frames.length)} of ${source} frames. Click one to enlarge it.`;
}

function setUpGallery() {
  const hasMasks = content.gallery.some((frame) => frame.labels.some((label) => label.outline));
  getElement("show-masks").parentElement.hidden = !hasMasks;
  populateNode(getElement("split"), {}, content.splits.map(([name]) => createHtml("option", {}, name)));
  getElement("split").hidden = content.splits.length < 2;
  getElement("split").onchange = () => showGallery();
  getElement("previous").onclick = () => openFrame(gallery.openIndex - 1);
  getElement("next").onclick = () => openFrame(gallery.openIndex + 1);
  getElement("viewer").onkeydown = ({ key }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (step) openFrame(gallery.openIndex + step);
  };
}


// DOM helpers. Text enters the page only as text nodes and attribute values, never as markup.

const content = JSON.parse(document.getElementById("content").textContent);
const getElement = (id) => document.getElementById(id);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const formatNumber = (value) => value.toLocaleString("en");
const formatPercent = (fraction) => `${+(fraction * 100).toPrecision(2)}%`;

// Sets `attributes` and appends the truthy `children`, which may be in arrays.
function populateNode(node, attributes = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

const createHtml = (tag, ...rest) => populateNode(document.createElement(tag), ...rest);
const createSvg = (tag, ...rest) =>
  populateNode(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);
const createDot = (colour) => createHtml("span", { class: "dot", style: `background:${colour}` });

// Wraps the backtick-quoted spans of `text` in <code> elements.
const formatCodeSpans = (text) =>
  text.split("`").map((span, index) => (index % 2 ? createHtml("code", {}, span) : span));

function createCard(title, description, ...children) {
  const paragraph = createHtml("p", { class: "muted" }, description);
  return createHtml("div", { class: "card" }, createHtml("h3", {}, title), paragraph, ...children);
}


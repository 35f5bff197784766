// Histograms and heat maps as SVG.

const PLOT = { left: 44, top: 8, width: 320, height: 150 };
const SERIES_CLASSES = ["primary", "secondary"];
const formatDegrees = (value) => `${value}°`;
const formatStops = (stops) => (stops ? `${+stops.toFixed(1)} stops` : "white");

function formatAspect(stops) {
  const ratio = +(2 ** Math.abs(stops)).toPrecision(2);
  return stops < 0 ? `1:${ratio}` : `${ratio}:1`;
}

const SCALES = {
  size: { ticks: [0.01, 0.03, 0.1, 0.3, 1].map(Math.log2), format: (stops) => formatPercent(2 ** stops) },
  aspect: { ticks: [-2, -1, 0, 1, 2], format: formatAspect },
  visible: { ticks: [0, 0.25, 0.5, 0.75, 1], format: formatPercent },
  brightness: { ticks: [-8, -6, -4, -2, 0], format: formatStops },
  x: { ticks: [0, 0.5, 1], format: formatPercent },
  y: { ticks: [0, 0.5, 1], format: formatPercent },
  azimuth: { ticks: [0, 90, 180, 270, 360], format: formatDegrees },
  elevation: { ticks: [-90, -45, 0, 45, 90], format: formatDegrees },
};

function createAxis(name) {
  const [low, high, binCount] = content.axes[name];
  const { ticks, format } = SCALES[name];
  const formatEdge = (bin) => format(low + ((high - low) * bin) / binCount);
  return {
    binCount,
    ticks: ticks.map((value) => [(value - low) / (high - low), format(value)]),
    formatBin: (bin) => `${formatEdge(bin)} to ${formatEdge(bin + 1)}`,
  };
}

// A tick is [fraction of `box` from its left or top edge, text].
function createPlot(title, box, xTicks, yTicks, marks) {
  const createLabel = (x, y, anchor, text) => createSvg("text", { x, y, "text-anchor": anchor }, text);
  const viewBox = `0 0 ${PLOT.left + PLOT.width + 18} ${box.top + box.height + 22}`;
  return createSvg(
    "svg",
    { class: "chart", viewBox, role: "img", "aria-label": title },
    marks,
    xTicks.map(([x, text]) => createLabel(box.left + x * box.width, box.top + box.height + 16, "middle", text)),
    yTicks.map(([y, text]) => createLabel(box.left - 6, box.top + y * box.height + 4, "end", text)),
  );
}

// Plots one series of counts, or two as grouped bars. `normalise` scales each to a total of 1.
function createHistogram(title, axis, series, { names, normalise } = {}) {
  const { left, top, width, height } = PLOT;
  const scaled = series.map((counts) => counts.map((count) => count / (normalise ? sum(counts) : 1)));
  const maxValue = Math.max(...scaled.flat());
  const yStep = Math.max(2 * 10 ** Math.floor(Math.log10(maxValue / 5)), normalise ? 0.02 : 2);
  const yMax = Math.ceil(maxValue / yStep) * yStep;
  const binWidth = width / axis.binCount;
  const barWidth = (binWidth * 0.88) / series.length;
  const yTicks = [0, 0.5, 1].map((y) => [y, (normalise ? formatPercent : formatNumber)(yMax * (1 - y))]);
  const gridLines = yTicks.map(([y]) =>
    createSvg("line", { x1: left, x2: left + width, y1: top + y * height, y2: top + y * height }));
  const bars = scaled.flatMap((values, index) => values.map((value, bin) => {
    const barHeight = Math.max((value / yMax) * height, 1);
    return value && createSvg("rect", {
      class: SERIES_CLASSES[index],
      x: left + binWidth * (bin + 0.06) + index * barWidth,
      y: top + height - barHeight,
      width: barWidth,
      height: barHeight,
    }, createSvg("title", {}, `${axis.formatBin(bin)}: ${formatNumber(series[index][bin])}`));
  }));
  const legend = names && createHtml("div", { class: "legend" }, names.map((name, index) =>
    createHtml("span", {}, createHtml("span", { class: `dot ${SERIES_CLASSES[index]}` }), name)));
  return [createPlot(title, PLOT, axis.ticks, yTicks, [...gridLines, ...bars]), legend];
}

// `counts` is row-major. Row 0 is at the top, or at the bottom with `flipY`.
function createHeatMap(title, xAxis, yAxis, counts, { aspect = 2, flipY = false } = {}) {
  const height = Math.min(PLOT.width / aspect, 180);
  const width = height * aspect;
  const box = { left: PLOT.left + (PLOT.width - width) / 2, top: PLOT.top, width, height };
  const maxCount = Math.max(...counts);
  const cells = counts.map((count, index) => {
    const [row, column] = [Math.floor(index / xAxis.binCount), index % xAxis.binCount];
    return count && createSvg("rect", {
      class: "primary",
      x: box.left + (column * width) / xAxis.binCount,
      y: box.top + ((flipY ? yAxis.binCount - 1 - row : row) * height) / yAxis.binCount,
      width: width / xAxis.binCount,
      height: height / yAxis.binCount,
      opacity: 0.14 + (0.86 * count) / maxCount, // the minimum keeps a count of 1 visible
      "shape-rendering": "crispEdges",
    }, createSvg("title", {}, `${xAxis.formatBin(column)}, ${yAxis.formatBin(row)}: ${formatNumber(count)}`));
  });
  const background = createSvg("rect", { class: "background", x: box.left, y: box.top, width, height });
  const yTicks = yAxis.ticks.map(([y, text]) => [flipY ? 1 - y : y, text]);
  return createPlot(title, box, xAxis.ticks, yTicks, [background, ...cells]);
}

function createLabelsPerFrameCard() {
  const { step, counts } = content.perFrame;
  const tickInterval = Math.ceil(counts.length / 10);
  const axis = {
    binCount: counts.length,
    ticks: counts.map((_, bin) => [(bin + 0.5) / counts.length, formatNumber(bin * step)])
      .filter((_, bin) => bin % tickInterval === 0),
    formatBin: (bin) => `${bin * step}${step > 1 ? ` to ${(bin + 1) * step - 1}` : ""} labels`,
  };
  const title = "Labels per frame";
  return createCard(title, "The number of frames with each label count.", createHistogram(title, axis, [counts]));
}

// Omits each chart whose counts are null.
function createChartCards(charts, orbitCounts) {
  const createBarCard = (title, description, axisName, series, options) => series[0] &&
    createCard(title, description, createHistogram(title, createAxis(axisName), series.filter(Boolean), options));
  const createViewpointCard = (title, description, counts) => counts && createCard(title, description,
    createHeatMap(title, createAxis("azimuth"), createAxis("elevation"), counts, { flipY: true }));
  const aspect = content.resolution[0] / content.resolution[1];
  return [
    createBarCard("Box size", "The square root of a box's area, as a fraction of the image's longer side.",
      "size", [charts.size]),
    createBarCard("Box shape", "Width to height. Tall boxes are on the left and wide ones on the right.",
      "aspect", [charts.aspect]),
    charts.position && createCard("Box position", "The density of box centres in the frame.",
      createHeatMap("Box position", createAxis("x"), createAxis("y"), charts.position, { aspect })),
    createBarCard("Visibility", "The fraction of each object that is neither occluded nor outside the frame.",
      "visible", [charts.visible, charts.unlabelled],
      { names: charts.unlabelled && ["labelled", "unlabelled"] }),
    createViewpointCard("Viewpoints on the objects",
      "The camera's azimuth and elevation in each model's axes. Blank cells have no view.", charts.viewpoints),
    createViewpointCard("Viewpoints on the scene",
      "The camera's azimuth and elevation along its orbit, over all frames.", orbitCounts),
  ].filter(Boolean);
}


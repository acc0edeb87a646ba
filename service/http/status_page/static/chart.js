// Line charts as plain SVG.

const MARGIN = { left: 46, right: 18, top: 8, bottom: 22 };

function svg(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

// Maps the span of `values` onto the pixels `from` to `to`, with about five ticks at round numbers.
function axis(values, padding, from, to) {
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const room = (most - least) * padding || (most > least ? 0 : most / 10 || 1);
  const [low, high] = [Math.max(0, least - room), most + room];
  const rough = (high - low) / 6;
  const step = [1, 2, 5, 10].map((round) => round * 10 ** Math.floor(Math.log10(rough))).find((size) => size >= rough);
  const ticks = [];
  for (let count = Math.ceil(low / step); count * step <= high; count++) ticks.push(count * step);
  return { ticks, pixel: (value) => from + ((value - low) / (high - low)) * (to - from) };
}

// Each series is {name, points: [[x, y], ...], dots}. Its name is its CSS class.
export function drawChart(box, { title, series, formatX, formatY }) {
  const points = series.flatMap((each) => each.points);
  if (!points.length) return box.replaceChildren();

  const { clientWidth: width, clientHeight: height } = box;
  const x = axis(points.map((point) => point[0]), 0, MARGIN.left, width - MARGIN.right);
  const y = axis(points.map((point) => point[1]), 0.05, height - MARGIN.bottom, MARGIN.top);
  const chart = svg("svg", { width, height, role: "img", "aria-label": title });
  for (const tick of y.ticks) {
    const level = y.pixel(tick);
    chart.append(
      svg("line", { x1: MARGIN.left, x2: width - MARGIN.right, y1: level, y2: level }),
      svg("text", { x: MARGIN.left - 6, y: level + 4, "text-anchor": "end" }, formatY(tick)),
    );
  }
  for (const tick of x.ticks) {
    chart.append(svg("text", { x: x.pixel(tick), y: height - 4, "text-anchor": "middle" }, formatX(tick)));
  }
  for (const { name, points, dots } of series) {
    const pixels = points.map(([across, up]) => [x.pixel(across), y.pixel(up)]);
    chart.append(svg("polyline", { class: name, points: pixels.join(" ") }));
    if (dots || pixels.length === 1) {
      chart.append(...pixels.map(([cx, cy]) => svg("circle", { class: name, cx, cy, r: 3 })));
    }
  }
  box.replaceChildren(chart);
}

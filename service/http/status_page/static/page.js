// Polls the summary, and shows it. Everything from the server goes into the page as text.

import { drawChart } from "./chart.js";
import { loadFields } from "./form.js";

const POLL_MILLISECONDS = 1000;
const TIMEOUT_MILLISECONDS = 5000;

const element = (id) => document.getElementById(id);
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const decimal = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 }).format;
const percent = new Intl.NumberFormat("en", { style: "percent", maximumSignificantDigits: 3 }).format;

function duration(seconds) {
  const [size, unit] = [[86400, "days"], [3600, "hours"], [60, "minutes"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

function showFigure(id, value, note) {
  element(id).textContent = value ?? "–";
  element(`${id}-note`).textContent = note;
}

function showVerdict(verdict, tone, warnings) {
  Object.assign(element("verdict"), { textContent: verdict, className: tone });
  const items = warnings.map((textContent) => Object.assign(document.createElement("li"), { textContent }));
  element("warnings").replaceChildren(...items);
}

function showFigures(learner) {
  const lag = learner.lag_messages ? `, lag ${compact(learner.lag_messages)}` : "";
  showFigure("events", whole(learner.events), `${whole(learner.events_per_second)} a second${lag}`);
  if (learner.logloss === null) return;
  const rates = `click rates ${percent(learner.predicted_ctr)} / ${percent(learner.observed_ctr)}`;
  showFigure("logloss", learner.logloss.toFixed(4), `a constant gets ${learner.constant_logloss.toFixed(4)}`);
  showFigure("calibration", learner.calibration?.toFixed(2), rates);
  showFigure("auc", learner.auc?.toFixed(3), `measured ${duration(learner.age_seconds)} ago`);
}

// One stretch of the history holds too few events to read, so each point is averaged with those just before it.
function smoothed(history, key) {
  const points = history.filter((point) => point[key] !== null);
  return points.map((point, index) => {
    const near = points.slice(Math.max(0, index - Math.ceil(points.length / 16)), index + 1);
    return [point.events, near.reduce((sum, each) => sum + each[key], 0) / near.length];
  });
}

function showCharts({ history, calibration_curve: curve }) {
  const line = (key) => smoothed(history, key);
  element("logged-legend").hidden = !line("logged_logloss").length;
  drawChart(element("loss-chart"), {
    title: "Logloss by events seen",
    series: [
      { name: "constant", points: line("constant_logloss") },
      { name: "logged", points: line("logged_logloss") },
      { name: "model", points: line("logloss") },
    ],
    formatX: compact,
    formatY: decimal,
  });
  const most = Math.max(...curve.flat());
  drawChart(element("calibration-chart"), {
    title: "Observed click rate by predicted click rate",
    series: [
      { name: "constant", points: curve.length ? [[0, 0], [most, most]] : [] },
      { name: "model", points: curve, dots: true },
    ],
    formatX: percent,
    formatY: percent,
  });
}

let shownVersion = null;

function show({ verdict, tone, warnings, model, learner }) {
  showVerdict(verdict, tone, warnings);
  showFigure("version", model?.version, model ? `${duration(model.age_seconds)} old` : "none yet");
  if (learner) {
    showFigures(learner);
    showCharts(learner);
  }
  if (model && model.version !== shownVersion) {
    shownVersion = model.version;
    loadFields();
  }
}

async function poll() {
  setTimeout(poll, POLL_MILLISECONDS);
  const response = await fetch("status/summary", { signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) }).catch(() => null);
  if (response?.ok) show(await response.json());
  else showVerdict("The server does not answer", "bad", []);
}

poll();

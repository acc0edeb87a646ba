// The cards and the two charts.

import { drawChart } from "./chart.js";
import { element, setText } from "./dom.js";

export const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const rate = new Intl.NumberFormat("en", { maximumFractionDigits: 0, maximumSignificantDigits: 2, roundingPriority: "morePrecision" }).format;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const decimal = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 }).format;
export const loss = new Intl.NumberFormat("en", { minimumSignificantDigits: 4, maximumSignificantDigits: 4 }).format;
export const percent = new Intl.NumberFormat("en", { style: "percent", maximumSignificantDigits: 3 }).format;

const NOT_RUNNING = {
  trained: "read from files",
  stopped: "the learner has stopped",
  silent: "at its last report",
  cut_off: "at its last report",
};

export function duration(seconds) {
  const [size, unit] = [[86400, "days"], [3600, "hours"], [60, "minutes"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

function showCard(id, value, note) {
  setText(element(id), String(value ?? "–"));
  setText(element(`${id}-note`), note ?? "");
}

function pace(learner, cutOff) {
  if (learner.state in NOT_RUNNING || cutOff) return NOT_RUNNING[learner.state] ?? NOT_RUNNING.cut_off;
  return `${rate(learner.events_per_second)} a second${learner.lag_messages ? `, lag\u00a0${compact(learner.lag_messages)}` : ""}`;
}

function span({ recent_events: events, recent_clicks: clicks }) {
  const clicked = clicks === null ? "" : `, of which ${whole(clicks)} clicked`;
  return `Logloss, calibration and AUC cover the latest ${whole(events)} events${clicked}.`;
}

function showCards(learner, cutOff, elapsed) {
  showCard("events", learner && whole(learner.events), learner && pace(learner, cutOff));
  const scored = learner?.recent_events ? learner : null;
  showCard("logloss", scored && loss(scored.logloss), scored && `a constant gets ${loss(scored.constant_logloss)}`);
  const rates = scored && `click rates ${percent(scored.predicted_ctr)}\u00a0/\u00a0${percent(scored.observed_ctr)}`;
  showCard("calibration", scored?.calibration?.toFixed(2), rates);
  showCard("auc", scored?.auc?.toFixed(3), scored && `measured ${duration(scored.age_seconds + elapsed)} ago`);
}

function showCharts(learner, isFloor) {
  const line = (key) => (learner?.history ?? []).filter((point) => point[key] !== null).map((point) => [point.events, point[key]]);
  const logged = isFloor ? "the floor (true probabilities)" : "the events' logged_ctr";
  drawChart(element("loss-chart"), {
    x: { title: "events seen", format: compact },
    y: { title: "logloss", format: decimal },
    series: [
      { name: "model", label: "model", points: line("logloss") },
      { name: "constant", label: "a constant prediction", points: line("constant_logloss") },
      { name: "logged", label: logged, points: line("logged_logloss") },
    ],
    empty: "No events yet",
  });
  const curve = learner?.calibration_curve ?? [];
  const most = Math.max(...curve.flat());
  drawChart(element("calibration-chart"), {
    x: { title: "predicted click rate", format: percent },
    y: { title: "observed click rate", format: percent },
    series: [
      { name: "model", label: "latest events", points: curve, dots: true },
      { name: "constant", label: "perfect", points: curve.length ? [[0, 0], [most, most]] : [] },
    ],
    empty: learner?.recent_events ? "Too few clicks yet" : "No events yet",
  });
}

// The summary came `elapsed` seconds ago. `lost` says that the server has not answered since.
export function showFigures({ model, learner, store_lost }, elapsed, lost) {
  const cutOff = lost || store_lost;
  const isOld = cutOff || ["stopped", "silent"].includes(learner?.state);
  for (const card of document.querySelectorAll(".of-learner")) card.classList.toggle("old", Boolean(learner) && isOld);
  element("version-card").classList.toggle("old", lost);

  const age = model && `${duration(model.age_seconds + elapsed)} old${model.pinned ? ", pinned" : ""}`;
  showCard("version", model?.version, age ? [model.name, age].filter(Boolean).join(", ") : "none yet");
  for (const id of ["loss-card", "calibration-card"]) element(id).hidden = model?.gives_ctr === false;
  showCards(learner, cutOff, elapsed);
  showCharts(learner, model?.logged_is_floor);
  setText(element("span"), learner?.recent_events ? span(learner) : "");
}

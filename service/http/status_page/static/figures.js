// The cards and the two charts.

import { drawChart } from "./chart.js";
import { element, setText } from "./dom.js";

export const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const rate = new Intl.NumberFormat("en", { maximumFractionDigits: 0, maximumSignificantDigits: 2, roundingPriority: "morePrecision" }).format;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const decimal = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 }).format;
const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;
export const loss = new Intl.NumberFormat("en", { minimumSignificantDigits: 4, maximumSignificantDigits: 4 }).format;
export const percent = new Intl.NumberFormat("en", { style: "percent", maximumSignificantDigits: 3 }).format;

const NOT_RUNNING = {
  trained: "read from files",
  stopped: "the learner has stopped",
  silent: "at its last report",
  cut_off: "at its last report",
};

const OLD_SECONDS = 300; // without an event, after which the figures are dimmed
const LATE_SECONDS = 60; // between an event's time and its scoring, from which that is said
const UNITS = [[86400, "day"], [3600, "hour"], [60, "minute"]];

// By the output that the figures are of.
const WORDS = {
  ctr: {
    output: "ctr", of: "", title: "Events", event: "event", scored: "events", outcome: "clicked", rate: "click rate",
    axis: "events seen", none: "No events yet", few: "Too few clicks yet",
  },
  cvr: {
    output: "cvr", of: " of cvr", title: "Clicks", event: "click", scored: "clicks whose window has closed", outcome: "converted", rate: "conversion rate",
    axis: "clicks whose window has closed", none: "Too few windows have closed", few: "Too few conversions yet",
  },
};

// For a span of time that is set, where `duration` would round 2.5 hours down.
export function exactDuration(seconds) {
  const [size, unit] = UNITS.find(([size]) => seconds >= size) ?? [1, ""];
  const count = threeDigits(seconds / size);
  return unit ? `${count} ${unit}${count === "1" ? "" : "s"}` : `${count} s`;
}

// For an age.
export function duration(seconds) {
  const [size, unit] = UNITS.find(([size]) => seconds >= 2 * size) ?? [1, ""];
  return `${whole(Math.floor(seconds / size))} ${unit}s`;
}

function showCard(id, value, note) {
  setText(element(id), String(value ?? "–"));
  setText(element(`${id}-note`), note ?? "");
}

function pace(learner, cutOff) {
  if (learner.state in NOT_RUNNING || cutOff) return NOT_RUNNING[learner.state] ?? NOT_RUNNING.cut_off;
  return `${rate(learner.events_per_second)} a second${learner.lag_messages ? `, lag\u00a0${compact(learner.lag_messages)}` : ""}`;
}

function span({ recent_events: events, recent_clicks: clicks, conversions }, words) {
  if (!events) return conversions && words.output === "cvr" ? "No click's window has closed yet, so there is no logloss or AUC." : "";
  const clicked = clicks === null ? "" : `, of which ${whole(clicks)} ${words.outcome}`;
  return `Logloss, calibration and AUC cover the latest ${whole(events)} ${words.scored}${clicked}.`;
}

const wasScoredLate = ({ age_seconds, event_age_seconds }) => event_age_seconds > age_seconds + LATE_SECONDS;

function freshness(learner, elapsed, words) {
  const text = `The last ${words.event} was scored ${duration(learner.age_seconds + elapsed)} ago`;
  if (!wasScoredLate(learner)) return `${text}.`;
  return `${text}, but is ${duration(learner.event_age_seconds + elapsed)} old: it is dated ${learner.event_time}.`;
}

function ageOf(learner, elapsed, words) {
  if (wasScoredLate(learner)) return `of ${words.event}s ${duration(learner.event_age_seconds + elapsed)} old`;
  return `measured ${duration(learner.age_seconds + elapsed)} ago`;
}

function showCards(learner, cutOff, elapsed, words) {
  showCard("events", learner && whole(learner.events), learner && pace(learner, cutOff));
  const scored = learner?.recent_events ? learner : null;
  const open = !scored && words.output === "cvr" ? learner?.conversions : null; // no window has closed
  const awaited = open && `once a window of ${exactDuration(open.window_seconds)} has closed`;
  showCard("logloss", scored && loss(scored.logloss), scored ? `a constant gets ${loss(scored.constant_logloss)}` : awaited);
  const rates = scored && `${words.rate}s ${percent(scored.predicted_ctr)}\u00a0/\u00a0${percent(scored.observed_ctr)}`;
  const ratio = scored ? scored.calibration : open?.calibration_so_far;
  showCard("calibration", ratio?.toFixed(2), rates ?? (open && "of the conversions so far"));
  showCard("auc", scored?.auc?.toFixed(3), scored ? ageOf(scored, elapsed, words) : awaited);
}

function showCharts(learner, isFloor, words) {
  const line = (key) => (learner?.history ?? []).filter((point) => point[key] !== null).map((point) => [point.events, point[key]]);
  const logged = isFloor ? "the floor (true probabilities)" : "the events' logged_ctr";
  drawChart(element("loss-chart"), {
    x: { title: words.axis, format: compact },
    y: { title: "logloss", format: decimal },
    series: [
      { name: "model", label: "model", points: line("logloss") },
      { name: "constant", label: "a constant prediction", points: line("constant_logloss") },
      { name: "logged", label: logged, points: line("logged_logloss") },
    ],
    empty: words.none,
  });
  const curve = learner?.calibration_curve ?? [];
  const most = Math.max(...curve.flat());
  drawChart(element("calibration-chart"), {
    x: { title: `predicted ${words.rate}`, format: percent },
    y: { title: `observed ${words.rate}`, format: percent },
    series: [
      { name: "model", label: `latest ${words.event}s`, points: curve, dots: true },
      { name: "constant", label: "perfect", points: curve.length ? [[0, 0], [most, most]] : [] },
    ],
    empty: learner?.recent_events ? words.few : words.none,
  });
}

function showTitles(words) {
  for (const id of ["logloss-title", "loss-title"]) setText(element(id), `Logloss${words.of}`);
  setText(element("calibration-title"), `Calibration${words.of}`);
  setText(element("events-title"), words.title);
  setText(element("loss-note"), `Each ${words.event} is scored before it is learned. Lower is better, unless the constant falls too.`);
}

// The summary came `elapsed` seconds ago. `lost` says that the server has not answered since.
export function showFigures({ model, learner, store_lost }, elapsed, lost) {
  const cutOff = lost || store_lost;
  const isOld = cutOff || ["stopped", "silent"].includes(learner?.state) || (learner?.state === "idle" && learner.age_seconds > OLD_SECONDS);
  for (const card of document.querySelectorAll(".of-learner")) card.classList.toggle("old", Boolean(learner) && isOld);
  element("version-card").classList.toggle("old", lost);

  const age = model && `${duration(model.age_seconds + elapsed)} old${model.pinned ? ", pinned" : ""}`;
  showCard("version", model?.version, age ? [model.name, age].filter(Boolean).join(", ") : "none yet");
  const words = WORDS[learner?.output ?? (model?.gives_ctr === false ? "cvr" : "ctr")];
  showTitles(words);
  showCards(learner, cutOff, elapsed, words);
  showCharts(learner, model?.logged_is_floor, words);
  setText(element("span"), learner?.events ? span(learner, words) : "");
  setText(element("freshness"), learner?.events ? freshness(learner, elapsed, words) : "");
}

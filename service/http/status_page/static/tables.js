// The store's models side by side, their choices, who is mispriced, and conversions by delay.

import { create, element, setText } from "./dom.js";
import { duration, exactDuration, loss, percent, whole } from "./figures.js";

const signed = new Intl.NumberFormat("en", { signDisplay: "always", minimumFractionDigits: 5, maximumFractionDigits: 5 }).format;
const share = new Intl.NumberFormat("en", { style: "percent", minimumFractionDigits: 1, maximumFractionDigits: 1, signDisplay: "negative" }).format;
const NONE = ["–", "none"];
const TONES = { better: "good", worse: "bad" };

// A cell is its text, or its text and its class. An unchanged table is left alone, so that a selection stays.
function showTable(target, headings, rows) {
  const content = JSON.stringify([headings, rows]);
  if (target.dataset.content === content) return;
  target.dataset.content = content;
  const newCell = (tag, [text, className = ""], column) => {
    const cell = create(tag, { className }, text);
    cell.dataset.heading = headings[column]; // a stacked table shows it beside the cell
    return cell;
  };
  const line = (tag, cells) => create("tr", {}, ...cells.map((cell, column) => newCell(tag, [cell].flat(), column)));
  target.replaceChildren(create("table", {}, line("th", headings), ...rows.map((row) => line("td", row))));
}

function learnerState({ is_running, is_held }, lost) {
  if (lost || is_running === null) return "unknown";
  return (is_running ? "running" : "not running") + (is_held ? ", held" : "");
}

function showModels(models, lost) {
  element("models-card").hidden = !models.length;
  element("models-card").classList.toggle("old", lost || models.some(({ is_running }) => is_running === null));
  const isByOutput = models.some(({ outputs }) => outputs.cvr);
  const rows = Object.keys(models[0]?.outputs ?? {}).flatMap((output) =>
    models.map(({ name, outputs: { [output]: { verdict, calibration, result, unfit_because } }, ...learner }) => [
      ...(isByOutput ? [output] : []),
      [name, "name"],
      [verdict + (unfit_because ? ", served as null" : ""), `words ${TONES[verdict] ?? ""}`],
      result ? [`${signed(result.logloss_difference)} (${result.interval.map((end) => signed(end)).join("\u00a0to\u00a0")})`, "words"] : NONE,
      calibration?.toFixed(2) ?? NONE,
      result ? whole(result.events) : NONE,
      learnerState(learner, lost),
    ]),
  );
  const headings = ["model", "verdict", "logloss difference (95 %)", "predicted / observed", "events in common", "learner"];
  showTable(element("models"), isByOutput ? ["output", ...headings] : headings, rows);
}

function showListed(listed) {
  const names = Object.entries(listed).map(([name, version]) => `${name} (${version === null ? "not loaded" : `version ${version}`})`);
  setText(element("listed"), names.length ? `A request may name ${names.join(", ")}.` : "");
}

function showChoices(choices, isByModel, outcomes) {
  element("choices-card").hidden = !choices.length;
  const note = `Since this server started. The cost is the share of expected ${outcomes} that exploring gave up, against always choosing the best.`;
  setText(element("choices-note"), note);
  const lines = [["model", "choices", "explored", "cost"], ...choices.map((each) => [each.name, whole(each.choices), share(each.explored), share(each.cost)])];
  const [headings, ...rows] = lines.map((line) => line.slice(isByModel ? 0 : 1));
  showTable(element("choices"), headings, rows);
}

function describeState({ unfit_because, held_by }) {
  const sentences = unfit_because ? [`cvr is not fit to bid on, and new snapshots give null for it: ${unfit_because}.`] : [];
  if (held_by.length) sentences.push(`cvr is held by ${held_by.join(" and ")}, and learns nothing from after the change.`);
  return sentences.join(" ");
}

function describeFeed({ learned_until, lateness_seconds }) {
  const sentences = learned_until ? [`Outcomes are learned up to ${learned_until}.`] : [];
  if (lateness_seconds >= 1) sentences.push(`The feed delivers up to ${duration(lateness_seconds)} late, and the learner waits that long.`);
  return sentences.join(" ");
}

function describe({ window_seconds, waiting_clicks, calibration_so_far: soFar, logloss, constant_logloss, calibration }, hasCards) {
  const sentences = [`${whole(waiting_clicks)} clicks are still within their window of ${exactDuration(window_seconds)}.`];
  if (soFar !== null) sentences.push(`Expected over observed conversions so far: ${soFar.toFixed(2)}.`);
  if (hasCards) return sentences.join(" ");
  if (logloss === null) sentences.push("No window has closed yet, so there is no logloss.");
  else sentences.push(`Where the window has closed, logloss is ${loss(logloss)} and a constant gets ${loss(constant_logloss)}; predicted over observed is ${calibration?.toFixed(2) ?? "unknown"}.`);
  return sentences.join(" ");
}

// `hasCards` says that the cards at the top show its figures.
function showConversions(conversions, hasCards) {
  element("conversions-card").hidden = !conversions;
  if (!conversions) return;
  setText(element("conversions-state"), describeState(conversions));
  setText(element("conversions-note"), describe(conversions, hasCards));
  setText(element("conversions-feed"), describeFeed(conversions));
  const { rates_by_delay: rates, shares_by_delay: shares } = conversions;
  const rows = rates.map(([delay, rate], row) => [exactDuration(delay), percent(rate), ...(shares.length ? [`${Math.round(100 * shares[row][1])}%`] : [])]);
  element("delays").hidden = !rates.length;
  showTable(element("delays"), ["within", "clicks that convert", ...(shares.length ? ["share of conversions"] : [])], rows);
}

function showPricing(learner) {
  element("pricing-card").hidden = !learner;
  element("pricing-hint").hidden = Boolean(learner?.pricing.length);
  for (const output of ["ctr", "cvr"]) {
    const [box, pricing] = [element(`pricing-${output}`), learner?.pricing.find((each) => each.output === output)];
    box.hidden = !pricing;
    if (!pricing) continue;
    const [verdict, table, limits] = box.children;
    setText(verdict, pricing.verdict);
    table.hidden = !pricing.rows.length;
    showTable(table, pricing.headings, pricing.rows.map(([value, ...cells]) => [[value, "name"], ...cells]));
    setText(limits, pricing.limits.join(" "));
  }
}

export function showTables({ model, models = [], listed = {}, choices = [], learner }, lost) {
  showModels(model ? models : [], lost); // with none in service, there is nothing to compare them with
  showListed(listed);
  showChoices(choices, models.length > 0 || choices.length > 1, model?.gives_ctr === false ? "conversions" : "clicks");
  showPricing(learner);
  showConversions(learner?.conversions, learner?.output === "cvr");
}

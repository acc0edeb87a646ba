// The prediction form. A score is shown only beside the very inputs that got it.

import { create, element, setText } from "./dom.js";
import { call } from "./server.js";

const HINTS = { category: "", number: "number", list: "a|b" };
const LONG_NAME = 13; // letters; a longer one gets a box of double width
const chance = new Intl.NumberFormat("en", { style: "percent", minimumSignificantDigits: 3, maximumSignificantDigits: 3 }).format;
const signed = new Intl.NumberFormat("en", { signDisplay: "exceptZero", minimumFractionDigits: 2, maximumFractionDigits: 2 }).format;

let fields = [];
let candidates = []; // each has its box, its heading's parts, and its inputs by field name
let shownModel = null;
let isUntouched = true; // neither the reader nor the page has filled anything in
let edition = 0; // counts changes, so that a late answer to older inputs is dropped

function say(text, className = "") {
  Object.assign(element("answer"), { textContent: text, className });
}

function forgetAnswer() {
  edition++;
  say("");
  element("unknown-note").hidden = true;
  for (const { score, inputs } of candidates) {
    score.textContent = "";
    for (const input of inputs.values()) mark(input, false);
  }
  for (const share of document.querySelectorAll(".share, .of-cvr, .of-history")) share.textContent = "";
}

function mark(input, isUnknown) {
  input.ariaInvalid = isUnknown ? "true" : null;
  input.closest(".field").querySelector(".mark").textContent = isUnknown ? "unknown" : "";
}

function placeholder(field) {
  return field.default === null ? HINTS[field.kind] : `${[field.default].flat().join("|")} (default)`;
}

const suggestedFor = (name) => (Object.hasOwn(shownModel?.suggested ?? {}, name) ? shownModel.suggested[name] : []);
const hasSuggestions = () => fields.some(({ name }) => suggestedFor(name).length);

// A datalist would hide the values that differ from what the box holds already.
function newMenu(input) {
  const menu = create("select", { title: "Common values", hidden: true });
  menu.addEventListener("change", () => {
    input.value = menu.value;
    menu.selectedIndex = -1;
  });
  return menu;
}

function showMenus() {
  for (const [name, input] of candidates.flatMap(({ inputs }) => [...inputs])) {
    const [menu, values] = [input.closest(".field").querySelector("select"), suggestedFor(name)];
    const isSame = JSON.stringify([...menu.options].map(({ value }) => value)) === JSON.stringify(values);
    if (isSame || menu === document.activeElement) continue;
    menu.replaceChildren(...values.map((value) => create("option", { value }, value)));
    Object.assign(menu, { selectedIndex: -1, hidden: !values.length });
  }
}

// One candidate has each field's commonest value, and the other its next.
function fillInExamples() {
  const ranks = fields.some(({ name }) => suggestedFor(name).length > 1) ? [0, 1] : [0];
  isUntouched = false;
  showCandidates(ranks.map((rank) => newCandidate((name) => suggestedFor(name)[rank] ?? suggestedFor(name)[0])));
}

const copyOf = (source) => newCandidate((name) => source?.inputs.get(name)?.value);

// `textOf` gives what a field's box starts with.
function newCandidate(textOf) {
  const candidate = { title: create("h3"), score: create("span", { className: "score" }), inputs: new Map() };
  const boxes = fields.map((field) => {
    const value = textOf(field.name) ?? "";
    const input = create("input", { value, placeholder: placeholder(field), autocapitalize: "off", spellcheck: false });
    candidate.inputs.set(field.name, input);
    const className = field.name.length > LONG_NAME ? "field long" : "field";
    const marks = create("div", {}, create("span", { className: "mark" }), create("span", { className: "share" }));
    const entry = create("div", { className: "entry" }, create("label", {}, field.name, input), newMenu(input));
    return create("div", { className }, entry, marks, create("div", { className: "of-cvr" }));
  });
  const remove = create("button", { type: "button", className: "plain" }, "Remove");
  remove.addEventListener("click", () => showCandidates(candidates.filter((each) => each !== candidate)));
  const heading = create("div", { className: "heading" }, candidate.title, candidate.score, remove);
  candidate.history = create("div", { className: "of-history" });
  candidate.box = create("div", { className: "candidate" }, heading, create("div", { className: "boxes" }, ...boxes), candidate.history);
  return candidate;
}

function showCandidates(shown) {
  candidates = shown;
  candidates.forEach(({ title }, index) => setText(title, `Candidate ${index + 1}`));
  element("fields").replaceChildren(...candidates.map(({ box }) => box));
  showMenus();
  forgetAnswer();
}

function valuesOf({ inputs }) {
  const typed = fields.map(({ name, kind }) => [name, inputs.get(name).value, kind]).filter(([, text]) => text);
  return Object.fromEntries(typed.map(([name, text, kind]) => [name, kind === "list" ? text.split("|") : text]));
}

const origin = ({ version, name }) => `version ${version}${name ? ` of ${name}` : ""}`;

const toneOf = (share) => (Math.abs(share) < 0.005 ? "" : share > 0 ? "good" : "bad");
const averageOf = ({ baseline }) => chance(1 / (1 + Math.exp(-baseline)));

// The second line under a box, where the model gives both scores.
function noteOnCvr(input, textContent, tone) {
  if (input) Object.assign(input.closest(".field").querySelector(".of-cvr"), { textContent, className: `of-cvr ${tone}` });
}

function showScores({ ctr, cvr, unknown, cvr_unknown, ...answer }) {
  const why = shownModel?.cvr_unfit_because;
  const noCvr = `cvr is null, since it is not fit to bid on${why ? `: ${why}` : ""}`;
  if (!ctr && !cvr) return say(`In ${origin(answer)}, ${noCvr}`, "caution");
  const [first, what] = ctr ? [ctr, "a click"] : [cvr, "a conversion"];
  const converting = (row) => (ctr && cvr ? `, and ${chance(cvr[row])} that it converts` : "");
  const unknownToCvr = (cvr && cvr_unknown) || [];
  candidates.forEach(({ score, inputs }, row) => {
    score.textContent = chance(first[row]) + converting(row);
    for (const name of unknown[row]) if (inputs.has(name)) mark(inputs.get(name), true);
    for (const name of unknownToCvr[row] ?? []) noteOnCvr(inputs.get(name), "unknown to cvr", "caution");
  });
  element("unknown-note").hidden = ![...unknown, ...unknownToCvr].flat().length;
  const words = first.length > 1 ? `Each candidate's chance of ${what}` : `${chance(first[0])} chance of ${what}${converting(0)}`;
  say(`${words}, from ${origin(answer)}${cvr === null ? `. Its ${noCvr}` : ""}`);
}

function showShares({ explanations, ...answer }) {
  const [first] = explanations;
  const column = (key) => first[key] == null ? first[key] : explanations.map((each) => each[key]);
  const ofCvr = column("cvr_explanation");
  showScores({ ctr: column("ctr"), cvr: column("cvr"), unknown: column("unknown"), cvr_unknown: ofCvr?.map((each) => each.unknown), ...answer });
  candidates.forEach(({ inputs, history }, row) => {
    const entries = Object.entries(explanations[row].shares).filter(([name]) => shownModel?.history.includes(name));
    history.replaceChildren(...entries.map(([name, share]) => create("span", { className: toneOf(share) }, `${name} ${signed(share)}`)));
    for (const [name, input] of inputs) {
      const [field, share] = [input.closest(".field"), explanations[row].shares[name] ?? 0];
      Object.assign(field.querySelector(".share"), { textContent: signed(share), className: `share ${toneOf(share)}` });
      if (explanations[row].missing.includes(name)) field.querySelector(".mark").textContent = "missing";
      if (!ofCvr) continue;
      const [toCvr, isUnknown] = [ofCvr[row].shares[name] ?? 0, ofCvr[row].unknown.includes(name)];
      noteOnCvr(input, `${isUnknown ? "unknown" : "cvr"} ${signed(toCvr)}`, isUnknown ? "caution" : toneOf(toCvr));
    }
  });
  const below = ofCvr ? `, and below that the same for cvr (${averageOf(ofCvr[0])})` : "";
  say(`${element("answer").textContent}. Under each field is what it adds to the log odds of an average event (${averageOf(first)})${below}.`);
}

// The server counts candidates from 0, and the form from 1.
function refusal(detail) {
  return detail.replace(/^candidates\[(\d+)\](?:\.|: )/, (_, row) => (candidates.length > 1 ? `Candidate ${+row + 1}, ` : ""));
}

async function ask(event, path, show) {
  event.preventDefault();
  forgetAnswer();
  const asked = edition;
  const answer = await call(path, { candidates: candidates.map(valuesOf) });
  if (asked !== edition) return;
  if (answer?.status === 200) show(answer.json);
  else if (typeof answer?.json?.detail === "string") say(refusal(answer.json.detail), "bad");
  else say("The server did not answer. Try again.", "bad");
}

// Follows the model in service. What was typed is kept while there is none, or while the server is `lost`.
export function showForm({ model }, lost) {
  const usable = lost ? null : model;
  const isReplaced = usable?.version === shownModel?.version && usable?.created !== shownModel?.created;
  if (isReplaced || !usable !== !shownModel) forgetAnswer();
  shownModel = usable;
  if (usable && JSON.stringify(usable.fields) !== JSON.stringify(fields)) {
    fields = usable.fields;
    showCandidates(candidates.length ? candidates.map(copyOf) : [copyOf(null)]);
  }
  if (isUntouched && hasSuggestions()) fillInExamples();
  if (usable) showMenus();

  element("form").hidden = !model;
  element("predict").disabled = element("explain").disabled = lost;
  element("explain").hidden = Boolean(model && !model.gives_ctr && model.cvr_unfit_because);
  element("form").classList.toggle("has-both", Boolean(model?.gives_ctr && model.gives_cvr));
  element("suggest").hidden = !hasSuggestions();
  let note = hasSuggestions() ? "A box's arrow lists the field's commonest values." : "No value is known to be common yet, so take some from your events.";
  note += " An empty box is left out of the request.";
  if (model?.history.length) note += ` The server adds ${model.history.join(" and ")} from the model's counts.`;
  if (lost) note = "The form works again once the server answers.";
  else if (!model) note = "The model's fields will appear here once there is a model.";
  setText(element("form-note"), note);
}

element("form").addEventListener("submit", (event) => ask(event, "status/predict", showScores));
element("explain").addEventListener("click", (event) => ask(event, "explain", showShares));
element("form").addEventListener("input", forgetAnswer);
element("form").addEventListener("focusin", () => (isUntouched = false));
element("add").addEventListener("click", () => showCandidates([...candidates, copyOf(candidates.at(-1))]));
element("suggest").addEventListener("click", fillInExamples);
element("clear").addEventListener("click", () => showCandidates([copyOf(null)]));

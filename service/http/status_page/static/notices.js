// The list of notices. What stands is never redrawn or moved, so a command in it can be selected.

import { create, element, setText } from "./dom.js";

const OPEN_NOTICES = 3; // the steps of any further ones start folded

const keys = new WeakMap(); // of each drawn notice and step

const withNames = (text) => text.split("`").map((piece, index) => (index % 2 ? create("code", {}, piece) : piece));

// Gives `parent` a child for each entry, and keeps those that it has already. Returns the children.
function arrange(parent, entries, keyOf, draw) {
  const old = [...parent.children];
  const children = entries.map((entry, index) => {
    const place = old.findIndex((child) => keys.get(child) === keyOf(entry));
    const child = place < 0 ? draw(entry, index) : old.splice(place, 1)[0];
    keys.set(child, keyOf(entry));
    return child;
  });
  for (const child of old) child.remove();
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
  return children;
}

// Each word is a box, so that a line breaks between two and never at the hyphen of an option or a date.
function newCommand(command) {
  const words = command.split(" ").flatMap((word) => [" ", create("span", {}, word)]);
  return create("code", { className: "command" }, ...words.slice(1));
}

function newStep({ text, command }) {
  const body = create("div", {}, create("p", {}, ...withNames(text)), ...(command ? [newCommand(command)] : []));
  return create("div", { className: "step" }, create("b"), body);
}

function newItem({ kind, text }, index) {
  const steps = create("details", { open: index < OPEN_NOTICES }, create("summary", {}, "What to do"), create("div"));
  const item = create("li", {}, create("p", { className: "headline" }, ...withNames(text)), create("p", { className: "detail" }), steps);
  item.dataset.kind = kind;
  return item;
}

function showSteps(details, steps) {
  const isShort = steps.every((step) => step.case === "Next");
  details.className = isShort ? "short" : "";
  details.open ||= isShort;
  arrange(details.lastChild, steps, ({ text, command }) => `${text}\n${command}`, newStep).forEach((row, index) => {
    const isFirstOfCase = !isShort && steps[index].case !== steps[index - 1]?.case;
    setText(row.firstChild, isFirstOfCase ? steps[index].case : "");
  });
}

export function showNotices(notices) {
  arrange(element("warnings"), notices, ({ text }) => text, newItem).forEach((item, index) => {
    const { tone, detail, steps } = notices[index];
    item.className = tone;
    setText(item.children[1], detail ?? "");
    showSteps(item.lastChild, steps);
  });
}

// The list of notices. One that stands is never redrawn or moved, so a command in it can be selected.

import { create, element, setText } from "./dom.js";

let items = new Map();

function newItem({ kind, text }) {
  const pieces = text.split("`").map((piece, index) => (index % 2 ? create("code", {}, piece) : piece));
  const item = create("li", {}, create("p", {}, ...pieces), create("p", { className: "detail" }));
  item.dataset.kind = kind;
  return item;
}

export function showNotices(notices) {
  const list = element("warnings");
  const before = items;
  items = new Map();
  for (const notice of notices) {
    let key = notice.text;
    while (items.has(key)) key += " "; // two warnings of one kind differ only in their detail
    const item = before.get(key) ?? newItem(notice);
    item.className = notice.tone;
    setText(item.lastChild, notice.detail ?? "");
    items.set(key, item);
  }
  for (const [key, item] of before) if (!items.has(key)) item.remove();
  [...items.values()].forEach((item, index) => {
    if (list.children[index] !== item) list.insertBefore(item, list.children[index] ?? null);
  });
}

// Everything from the server goes into the page through these, as text.

export const element = (id) => document.getElementById(id);

export function create(tag, properties = {}, ...children) {
  const created = Object.assign(document.createElement(tag), properties);
  created.append(...children);
  return created;
}

// Writing the same text again would drop the reader's selection, and have a screen reader repeat it.
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

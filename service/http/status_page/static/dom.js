// Everything from the server goes into the page through these, as text.

export const element = (id) => document.getElementById(id);

export function create(tag, properties = {}, ...children) {
  const created = Object.assign(document.createElement(tag), properties);
  created.append(...children);
  return created;
}

// Writing the same text again would drop the reader's selection, and have a screen reader repeat it.
export function setText(target, text) {
  if (target.textContent === text) return;
  const pieces = text.split(/(\d{4}-\d\d-\d\dT[\d:]+Z)/); // so that no line breaks inside a time
  target.replaceChildren(...pieces.map((piece, index) => (index % 2 ? create("time", {}, piece) : piece)).filter(Boolean));
}

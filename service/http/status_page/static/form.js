// The prediction form. It calls /model and /predict as any client does, so it needs a token where they do.

const element = (id) => document.getElementById(id);
const PLACEHOLDERS = { categorical: "", numeric: "number", scaled: "number", multi_valued: "a|b" };

let inputs = new Map(); // by field name
let shownFeatures = null;

async function call(path, body) {
  const token = element("token").value.trim();
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) },
    body: body && JSON.stringify(body),
  });
  if (response.status === 401) element("token-label").hidden = false;
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.detail);
  return answer;
}

function say(text, className = "") {
  Object.assign(element("answer"), { textContent: text, className });
}

function showFields(features) {
  const typed = inputs;
  inputs = new Map();
  element("fields").replaceChildren();
  for (const [kind, placeholder] of Object.entries(PLACEHOLDERS)) {
    for (const name of features[kind]) {
      const input = Object.assign(document.createElement("input"), { placeholder, value: typed.get(name)?.value ?? "" });
      const label = document.createElement("label");
      label.append(name, input); // a string is appended as text, never as markup
      element("fields").append(label);
      inputs.set(name, input);
    }
  }
}

// A new version can bring new fields.
export async function loadFields() {
  element("form").hidden = false;
  element("form-note").textContent = "A field left empty counts as missing.";
  try {
    const { features } = await call("model");
    if (JSON.stringify(features) === JSON.stringify(shownFeatures)) return;
    shownFeatures = features;
    showFields(features);
    say("");
  } catch (error) {
    say(error.message, "bad");
  }
}

function typedValue(name, input) {
  return shownFeatures.multi_valued.includes(name) ? input.value.split("|") : input.value;
}

async function predict(event) {
  event.preventDefault();
  if (!shownFeatures) return loadFields();
  const filled = [...inputs].filter(([, input]) => input.value);
  const features = Object.fromEntries(filled.map(([name, input]) => [name, typedValue(name, input)]));
  try {
    const { ctr, version } = await call("predict", { features });
    say(`${(100 * ctr[0]).toPrecision(3)}% chance of a click, from version ${version}`);
  } catch (error) {
    say(error.message, "bad");
  }
}

element("form").addEventListener("submit", predict);
element("token").addEventListener("change", loadFields);

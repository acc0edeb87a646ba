// Polls the summary, and keeps the page true whether or not the server answers.

import { element, setText } from "./dom.js";
import { duration, showFigures } from "./figures.js";
import { showForm } from "./form.js";
import { showNotices } from "./notices.js";
import { call, hasToken, setToken } from "./server.js";
import { showTables } from "./tables.js";

const TICK_MILLISECONDS = 1000;

const NOTHING = { notices: [], model: null, learner: null };

let summary = NOTHING;
let answeredAt = null;
let lost = false;
let locked = false; // the server wants a token, or another one
let nextPoll = null;
let polls = 0;

function showVerdict(text, tone) {
  setText(element("verdict"), text);
  element("verdict").className = tone;
}

function show() {
  if (answeredAt === null && !lost && !locked) return;
  const elapsed = answeredAt === null ? 0 : Math.max(0, Date.now() - answeredAt) / 1000;
  if (lost) {
    showVerdict("The server does not answer", "bad");
    const detail = answeredAt && `The figures below are from its last answer, ${duration(elapsed)} ago.`;
    const steps = [{ case: "Next", text: "See whether `onnstream serve` still runs, and read the end of its log." }];
    showNotices([{ kind: "server", tone: "bad", text: "This page cannot reach the server, and keeps trying.", detail, steps }]);
  } else if (locked) {
    showVerdict("Enter one of the server's tokens to see this page", "waiting");
    showNotices([]);
  } else {
    showVerdict(summary.verdict, summary.tone);
    showNotices(summary.notices);
  }
  setText(element("not-yet-judged"), (!lost && summary.not_yet_judged) || "");
  element("main").hidden = locked;
  showFigures(summary, elapsed, lost);
  showTables(summary, lost);
  showForm(summary, lost);
}

function showAccess() {
  element("token-form").hidden = !locked && !hasToken();
  element("metrics-link").hidden = locked || hasToken(); // a link cannot send the token
  const [text, className] = locked ? ["The token is wrong.", "bad"] : ["Accepted.", "good"];
  setText(element("token-answer"), hasToken() && !lost ? text : "");
  element("token-answer").className = className;
}

async function poll() {
  clearTimeout(nextPoll);
  const number = ++polls;
  const answer = await call("status/summary");
  if (number !== polls) return; // it was sent with an older token
  nextPoll = setTimeout(poll, TICK_MILLISECONDS);
  locked = answer?.status === 401;
  lost = !locked && (answer?.status !== 200 || !answer.json?.notices); // a proxy may answer in the server's place
  if (locked) [summary, answeredAt] = [NOTHING, null];
  else if (!lost) [summary, answeredAt] = [answer.json, Date.now()];
  show();
  showAccess();
}

function tryToken(event) {
  event.preventDefault();
  setToken(element("token").value);
  setText(element("token-answer"), "");
  poll();
}

element("token-form").addEventListener("submit", tryToken);
element("token").addEventListener("change", tryToken);
addEventListener("resize", show);
setInterval(show, TICK_MILLISECONDS); // ages count on while a poll hangs
poll();

// Calls to the server, with the token that the reader has given.

const TIMEOUT_MILLISECONDS = 5000;

let token = "";

export const hasToken = () => token !== "";

// Takes a token as it is pasted: alone, or with the words that come before it in a header.
export function setToken(text) {
  token = text.trim().replace(/^(authorization:\s*)?bearer\s+/i, "");
}

// The status and the JSON of the answer, or null if there is no such answer.
export async function call(path, body) {
  const fitsHeader = /^[!-~]+$/.test(token); // any other is wrong, and would make fetch throw
  try {
    const response = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: { "Content-Type": "application/json", ...(fitsHeader && { Authorization: `Bearer ${token}` }) },
      body: body && JSON.stringify(body),
      signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS),
    });
    return { status: response.status, json: await response.json() };
  } catch {
    return null;
  }
}

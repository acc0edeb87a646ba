// A server with tokens gives its schema only for one. Until then the page shows a shell that has the Authorize button.

let loads = 0;

function shell(description) {
  return {
    openapi: "3.1.0",
    info: { title: "onnstream", description },
    paths: {},
    components: { securitySchemes: { bearer: { type: "http", scheme: "bearer" } } },
  };
}

async function fetchSchema(token) {
  const fitsHeader = /^[!-~]+$/.test(token ?? ""); // any other is wrong, and would make fetch throw
  try {
    const response = await fetch("openapi.json", { headers: fitsHeader ? { Authorization: `Bearer ${token}` } : {} });
    if (response.ok) return await response.json();
    if (response.status === 401) {
      return shell(`${token ? "The token is wrong. " : ""}To see the routes, choose Authorize and enter one of the server's tokens.`);
    }
  } catch {
    // said below
  }
  return shell("The server does not answer. Load this page again.");
}

async function load(system) {
  const number = ++loads;
  const schema = await fetchSchema(system.authSelectors.authorized().getIn(["bearer", "value"])?.trim());
  if (number === loads) system.specActions.updateSpec(JSON.stringify(schema));
}

function thenLoad(action, system) {
  return (...parameters) => {
    action(...parameters);
    load(system);
  };
}

window.ui = SwaggerUIBundle({
  dom_id: "#swagger-ui",
  spec: shell("Loading…"),
  deepLinking: true,
  validatorUrl: null,
  onComplete: () => loads || load(window.ui),
  plugins: [() => ({ statePlugins: { auth: { wrapActions: { authorize: thenLoad, logout: thenLoad } } } })],
});

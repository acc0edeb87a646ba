// The schema's example names the model's fields only to a caller with a token, so it is fetched again with each one.

function thenReload(action, system) {
  return (...parameters) => {
    action(...parameters);
    const pathMethod = ["/predict", "post"];
    const edited = system.oas3Selectors.hasUserEditedBody(...pathMethod);
    system.specActions.download();
    if (!edited) system.oas3Actions.setRequestBodyValue({ pathMethod, value: undefined }); // or the old example stays
  };
}

function addToken(request) {
  const token = request.loadSpec && window.ui?.authSelectors.authorized().getIn(["bearer", "value"]);
  if (token) request.headers.Authorization = `Bearer ${token}`;
  return request;
}

window.ui = SwaggerUIBundle({
  dom_id: "#swagger-ui",
  url: "openapi.json",
  deepLinking: true,
  validatorUrl: null,
  requestInterceptor: addToken,
  plugins: [() => ({ statePlugins: { auth: { wrapActions: { authorize: thenReload, logout: thenReload } } } })],
});

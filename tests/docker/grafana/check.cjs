// Reads {name: dashboard} from standard input, and prints the list of what Grafana's own packages find wrong.
// Its working directory is the folder that has those packages.
const { readFileSync } = require("node:fs");
const { createRequire } = require("node:module");
const { resolve } = require("node:path");

const PROGRAM = resolve("dashboards.ts"); // exists only in memory
const installed = createRequire(PROGRAM);
const ts = installed("typescript");
globalThis.navigator ??= { languages: ["en"] }; // for the list of units. Node has its own from version 21
const data = installed("./data.cjs"); // @grafana/data, bundled, since Node 18 cannot load it as it is published

const PANEL_KINDS = { stat: "Stat", timeseries: "TimeSeries", barchart: "BarChart", table: "Table" };
const PREAMBLE = [
  'import type * as schema from "@grafana/schema";',
  ...Object.entries(PANEL_KINDS).map(
    ([kind, name]) =>
      `import type * as ${kind} from ` +
      `"@grafana/schema/dist/esm/raw/composable/${kind}/panelcfg/x/${name}PanelCfg_types.gen";`,
  ),
  // JSON has an enum's text where TypeScript wants its member.
  "type Json<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Json<T[K]> } : T;",
];

/** Each part of a dashboard, as [place, its type in the schema, value]. */
function* typedParts(name, { panels, templating, ...rest }) {
  yield [name, "schema.Dashboard", rest];
  for (const variable of templating.list) yield [`${name}: ${variable.name}`, "schema.VariableModel", variable];
  for (const panel of panels) {
    const place = `${name}: ${panel.title}`;
    yield [place, panel.type === "row" ? "schema.RowPanel" : "schema.Panel", panel];
    if (panel.type === "row") continue;
    // Grafana gives its defaults to the options that a panel leaves out.
    yield [place, `Partial<${panel.type}.Options>`, panel.options ?? {}];
    const custom = panel.fieldConfig.defaults.custom;
    if (custom) yield [place, `${panel.type}.FieldConfig`, custom];
  }
}

/** The schema is published as types alone, so the compiler checks it: one part on each line. */
function* schemaFaults(boards) {
  const parts = boards.flatMap(([name, board]) => [...typedParts(name, board)]);
  const lines = parts.map(([, type, value]) => `(${JSON.stringify(value)}) satisfies Json<${type}>;`);
  const options = { strict: true, skipLibCheck: true, module: ts.ModuleKind.Preserve, lib: ["lib.es5.d.ts"] };
  const host = ts.createCompilerHost(options);
  host.readFile = (path) => (path === PROGRAM ? [...PREAMBLE, ...lines].join("\n") : ts.sys.readFile(path));
  for (const fault of ts.getPreEmitDiagnostics(ts.createProgram([PROGRAM], options, host))) {
    const line = fault.file?.getLineAndCharacterOfPosition(fault.start).line;
    const place = parts[line - PREAMBLE.length]?.[0] ?? "the checker";
    yield `${place}: ${ts.flattenDiagnosticMessageText(fault.messageText, " ")}`;
  }
}

const { visualization } = data.createTheme();
const IS_KNOWN = {
  unit: (id) => id in data.getValueFormatterIndex(),
  colour: (name) => visualization.getColorByName(name) !== name,
  reducer: data.isReducerID,
  transformation: (id) => Object.values(data.DataTransformerID).includes(id),
  matcher: (id) => data.fieldMatchers.getIfExists(id),
  property: (id) => Object.values(data.FieldConfigProperty).includes(id),
  time: data.dateMath.isValid,
  interval: data.isValidGrafanaDuration,
};

/** What the schema takes as any text, and Grafana looks up, as [place, kind, values]. */
function* namedThings(name, board) {
  yield [name, "time", [board.time.from, board.time.to]];
  yield [name, "interval", [board.refresh]];
  for (const panel of board.panels.filter(({ type }) => type !== "row")) {
    const place = `${name}: ${panel.title}`;
    const { defaults, overrides } = panel.fieldConfig;
    yield [place, "unit", [defaults.unit]];
    yield [place, "colour", defaults.thresholds?.steps.map(({ color }) => color)];
    yield [place, "reducer", panel.options?.reduceOptions?.calcs];
    yield [place, "transformation", panel.transformations?.map(({ id }) => id)];
    yield [place, "matcher", overrides.map(({ matcher }) => matcher.id)];
    yield [place, "property", overrides.flatMap(({ properties }) => properties.map(({ id }) => id))];
  }
}

function* unknownNames(boards) {
  for (const [place, kind, values = []] of boards.flatMap(([name, board]) => [...namedThings(name, board)])) {
    for (const value of values) if (!IS_KNOWN[kind](value)) yield `${place}: Grafana has no ${kind} "${value}"`;
  }
}

const boards = Object.entries(JSON.parse(readFileSync(0, "utf8")));
console.log(JSON.stringify([...schemaFaults(boards), ...unknownNames(boards)]));

const { globSync } = require("node:fs");

/** The entries of src/, in order. Each imports only from earlier tiers, type imports included. */
const TIERS = [
  ["util"],
  ["method"],
  ["model"],
  ["data", "clients", "run"],
  ["engine", "metrics"],
  ["rollout", "scoring"],
  ["registry"],
  ["train", "synthesis", "write", "eval", "export"],
  ["pipeline"],
  ["index.ts"],
  ["studio"],
  ["cli"],
];

const BACKENDS = "^src/engine/local/backends/";
const VALUE_IMPORTS = { dependencyTypesNot: ["type-only"] };

const forbid = (name, from, to) => ({ name, severity: "error", from, to });
const matchEntries = (names) => `^src/(${names.map(RegExp.escape).join("|")})(/|$)`;

const tierRules = TIERS.flatMap((tier, tierIndex) =>
  tier.map((name) =>
    forbid(
      `${name}-imports-only-earlier-tiers`,
      { path: matchEntries([name]) },
      { path: "^src/", pathNot: matchEntries([name, ...TIERS.slice(0, tierIndex).flat()]) },
    ),
  ),
);

const unlistedEntries = globSync("*", { cwd: "src" }).filter((name) => !TIERS.flat().includes(name));
if (unlistedEntries.length > 0) throw new Error(`TIERS lacks these entries of src/: ${unlistedEntries.join(", ")}`);

module.exports = {
  forbidden: [
    ...tierRules,
    forbid("no-file-cycles", {}, { circular: true }),
    forbid(
      "method-is-pure",
      { path: "^src/method/" },
      { pathNot: ["^src/method/", "^src/util/(errors|numbers)\\.ts$", "node_modules/zod/"] },
    ),
    forbid("only-ffi-imports-koffi", { pathNot: `${BACKENDS}ffi\\.ts$` }, { path: "node_modules/koffi/" }),
    forbid(
      "back-ends-are-independent",
      { path: `${BACKENDS}([^/]+)/` },
      { path: BACKENDS, pathNot: `${BACKENDS}($1/|ffi\\.ts$)` },
    ),
    forbid(
      "back-ends-are-used-through-the-interface",
      { pathNot: [BACKENDS, "^src/engine/local/(open-backend|doctor)\\.ts$", "^src/export/"] },
      { path: BACKENDS },
    ),
    forbid(
      "export-imports-only-ggml-weight-math",
      { path: "^src/export/" },
      { path: BACKENDS, pathNot: `${BACKENDS}ggml/weight-math\\.ts$` },
    ),
    forbid(
      "front-ends-use-the-entry-points",
      { path: "^src/(cli|studio)/" },
      {
        path: "^src/",
        pathNot: ["^src/(cli|studio|util)/", "^src/(index|pipeline/internal|metrics/labels)\\.ts$"],
        ...VALUE_IMPORTS,
      },
    ),
    forbid(
      "the-page-imports-no-server-code",
      { path: "^src/studio/app/" },
      { path: "^src/", pathNot: ["^src/studio/app/", "^src/util/errors\\.ts$"], ...VALUE_IMPORTS },
    ),
  ],
  options: {
    doNotFollow: { path: "node_modules" },
    tsPreCompilationDeps: true,
    tsConfig: { fileName: "tsconfig.json" },
  },
};

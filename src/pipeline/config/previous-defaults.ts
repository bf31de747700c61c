// A run continues with the defaults that it was started with. docs/formats.md says when to add an entry here.
import { isDeepStrictEqual } from "node:util";
import { PREVIOUS_SMALL_EMBEDDER } from "../../scoring/settings.ts";

interface PreviousDefault {
  /** The config section that uses the setting. A run that was started without it gets the current default. */
  section: string;
  path: string;
  /** The earlier default or, for a new setting, the value that selects the earlier behaviour. */
  value: unknown;
}

/** Append only, so that the first entry for a path is the oldest. */
const PREVIOUS_DEFAULTS: readonly PreviousDefault[] = [
  // Release 0.1.0.
  { section: "rl", path: "rl.reward.version", value: 1 },
  { section: "rl", path: "rl.reward.embedder", value: PREVIOUS_SMALL_EMBEDDER },
  { section: "rl", path: "equivalence", value: { type: "embedding", model: PREVIOUS_SMALL_EMBEDDER, threshold: 0.85 } },
];

/** The value that applied to a run whose records lack the setting, if that is not the current default. */
export function getOldestDefault(path: readonly string[]): unknown {
  return PREVIOUS_DEFAULTS.find((entry) => entry.path === path.join("."))?.value;
}

/** The earlier defaults that apply to a run: those that its `storedConfig` has, for the settings that `input` omits. */
export function findPreviousDefaults(input: unknown, storedConfig: unknown): { path: string[]; value: unknown }[] {
  return PREVIOUS_DEFAULTS.flatMap(({ section, path: dottedPath, value }) => {
    const path = dottedPath.split(".");
    const isUsed = [input, storedConfig].every((config) => getValue(config, [section]));
    const isOmitted = (getValue(input, path) ?? undefined) === undefined;
    const storedValue = getValue(storedConfig, path) ?? getOldestDefault(path);
    return isUsed && isOmitted && isDeepStrictEqual(storedValue, value) ? { path, value } : [];
  });
}

export function getValue(root: unknown, path: readonly string[]): unknown {
  return path.reduce((value, key) => (value as Record<string, unknown> | null | undefined)?.[key], root);
}

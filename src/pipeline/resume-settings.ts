// Records the settings that determine a stage's result, and rejects a resume with different ones.
import { dirname } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { z } from "zod";
import type { ServerSettings } from "../clients/openai/settings.ts";
import { defineFormat, STAGE_MIGRATIONS } from "../run/migrations.ts";
import { omitDevices } from "../scoring/settings.ts";
import { ConflictError } from "../util/errors.ts";
import { readJson, writeJson } from "../util/files.ts";
import { getOldestDefault, getValue } from "./config/previous-defaults.ts";
import { type DataConfig, dataConfigSchema } from "./config/schema.ts";

const stageFormat = defineFormat(z.object({ settings: z.looseObject({}) }), STAGE_MIGRATIONS);

/**
 * Writes `settings` to `file` or, if `isResuming`, throws if they differ from those in `file`.
 * `settings` has each value at its path in `config`. A setting that the record lacks is compared with its oldest
 * default, since the release that wrote the record did not have it.
 */
export async function assertResumeCompatible(
  file: string,
  config: DataConfig,
  settings: unknown,
  isResuming: boolean,
): Promise<void> {
  const current = normalizeSettings(settings);
  if (!isResuming) return writeJson(file, { version: stageFormat.version, settings: current });
  const stored = await readJson(file, stageFormat.schema);
  const changes = listChanges(config, stored.settings, current);
  if (changes.length > 0) throw createChangedSettingsError(dirname(file), changes);
}

export function createChangedSettingsError(directory: string, changes: readonly string[]): ConflictError {
  return new ConflictError(
    `${directory} was started with other settings:\n  ${changes.join("\n  ")}\nChange them back, or set output to a new directory`,
  );
}

function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null;
}

/** Converts `settings` to JSON values, without those that do not affect a stage's result. */
function normalizeSettings(settings: unknown): unknown {
  const json = JSON.stringify(omitDevices(settings), (_, value) => omitTransportSettings(value));
  return json && JSON.parse(json);
}

/** Transport settings do not affect a server's responses. Its `url` is kept only if it has no `model` name. */
function omitTransportSettings(value: unknown): unknown {
  if (!isObject(value) || !("url" in value)) return value;
  const { url, apiKeyEnv, concurrency, retries, backoffSeconds, stallSeconds, prices, ...rest } =
    value as ServerSettings;
  return rest.model ? rest : { url, ...rest };
}

function listChanges(config: DataConfig, stored: unknown, current: unknown, path: string[] = []): string[] {
  const previous =
    stored === undefined ? normalizeSettings(getOldestDefault(path) ?? getDefaultValue(config, path)) : stored;
  if (isDeepStrictEqual(previous, current)) return [];
  if (isObject(previous) && isObject(current)) {
    const keys = Object.keys({ ...previous, ...current });
    return keys.flatMap((key) => listChanges(config, previous[key], current[key], [...path, key]));
  }
  const formatValue = (value: unknown): string => JSON.stringify(value) ?? "unset";
  return [`${path.join(".")} was ${formatValue(previous)}, and is now ${formatValue(current)}`];
}

/** The value that the schema assigns if `config` omits the setting at `recordPath`; undefined if it has no default. */
function getDefaultValue(config: DataConfig, recordPath: readonly string[]): unknown {
  // The data stage records the config's `format` under `data`.
  const path = recordPath[0] === "data" && recordPath[1] === "format" ? recordPath.slice(1) : recordPath;
  const input = JSON.parse(JSON.stringify(config));
  const parent = getValue(input, path.slice(0, -1));
  if (!isObject(parent)) return undefined;
  delete parent[path[path.length - 1]];
  return getValue(dataConfigSchema.safeParse(input).data, path);
}

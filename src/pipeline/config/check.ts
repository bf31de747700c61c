import type { z } from "zod";
import { listUnsupportedSettings } from "../../engine/tinker/profiles.ts";
import { getPlannedAspects } from "../../method/format.ts";
import { shouldBranch } from "../../train/settings.ts";
import { SettingError } from "../../util/errors.ts";
import { checkSchema } from "../../util/validation.ts";
import { type Config, configSchema, type DataConfig, dataConfigSchema } from "./schema.ts";

/** Names the file or override that set the value at `path`. For an empty path, it names the config. */
export type SourceLocator = (path: readonly PropertyKey[]) => string;

/** Applies the defaults. A `SettingError` lists every invalid setting, with its source and its path. */
export function checkConfig(input: unknown, locateSource: SourceLocator = () => "config"): Config {
  const config = parseSettings(input, configSchema, locateSource);
  const conflicts = listConflicts(config).map((conflict) => `${locateSource([])}: ${conflict}`);
  if (conflicts.length > 0) throw new SettingError(conflicts.join("\n"));
  return config;
}

export function checkDataConfig(input: unknown, locateSource: SourceLocator): DataConfig {
  return parseSettings(input, dataConfigSchema, locateSource);
}

function parseSettings<T>(input: unknown, schema: z.ZodType<T>, locateSource: SourceLocator): T {
  const { data, violations } = checkSchema(removeNulls(input), schema);
  if (!violations) return data;
  throw new SettingError(violations.map(({ path, message }) => `${locateSource(path)}: ${message}`).join("\n"));
}

/** Treats a null value as an omitted key. In a server's `extraBody` and a source's `columns`, null has a meaning. */
function removeNulls(value: unknown): unknown {
  if (Array.isArray(value)) return value.map(removeNulls);
  if (typeof value !== "object" || value === null) return value;
  const entries = Object.entries(value).filter(([, inner]) => inner !== null);
  return Object.fromEntries(
    entries.map(([key, inner]) => [key, key === "extraBody" || key === "columns" ? inner : removeNulls(inner)]),
  );
}

function listConflicts({ data, sft, rl, format, tuning, local, engine, tinker }: Config): string[] {
  const branches = rl && shouldBranch(rl);
  const conflicts = [
    !sft && !rl && "there is nothing to train: add an sft or an rl section",
    sft && !sft.data && !data?.sources && "sft.data is required",
    rl && !rl.prompts && !data?.sources && !data?.filter?.prompts && !(data?.filter && sft) && "rl.prompts is required",
    branches &&
      getPlannedAspects(format).length === 0 &&
      `format.layout=${format.layout} has no plan to branch in: set rl.branching.enabled=false`,
    branches && rl.branching.branchFactor < rl.groupSize && "rl.branching.branchFactor must be at least rl.groupSize",
    (rl?.promptsPerUpdate ?? 0) > (rl?.promptsPerStep ?? 0) && "rl.promptsPerUpdate must be at most rl.promptsPerStep",
    tuning.mode === "full" &&
      local.quantize &&
      "local.quantize is for a frozen base, so it cannot go with tuning.mode=full",
    engine === "tinker" && !tinker && "engine=tinker needs tinker.url and tinker.server",
    ...(engine === "tinker" && tinker ? listUnsupportedSettings(tinker, { tuning, sft, rl }) : []),
  ];
  return conflicts.filter((conflict) => typeof conflict === "string");
}

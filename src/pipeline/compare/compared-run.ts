// One row of a comparison: an evaluated run, or a directory of runs that differ only by seed.
import { readdir } from "node:fs/promises";
import { join } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { type Evaluation, readEvaluations } from "../../eval/harness/results.ts";
import { type Metrics, readMetrics } from "../../run/metrics.ts";
import { omitDevices } from "../../scoring/settings.ts";
import { NotFoundError, SettingError } from "../../util/errors.ts";
import { loadConfig } from "../config/load.ts";
import type { Config } from "../config/schema.ts";

export interface ComparedRun {
  name: string;
  /** The evaluations of all seeds. */
  evaluations: Evaluation[];
  /** The first seed's training metrics. */
  curves: Record<"sft" | "rl", Metrics[]>;
}

export async function readComparedRun(name: string, directory: string): Promise<ComparedRun> {
  const directEvaluations = await readEvaluations(directory);
  const seeds =
    directEvaluations.length > 0 ? [{ directory, evaluations: directEvaluations }] : await readSeeds(directory);
  if (seeds.length === 0) throw new NotFoundError(`${directory} has no evaluation: run "dpwriter eval" on it first`);
  const [sft, rl] = await Promise.all(["sft", "rl"].map((stage) => readMetrics(join(seeds[0].directory, stage))));
  return { name, evaluations: seeds.flatMap(({ evaluations }) => evaluations), curves: { sft, rl } };
}

async function readSeeds(parent: string): Promise<{ directory: string; evaluations: Evaluation[] }[]> {
  const directories = (await readdir(parent).catch(() => [])).sort().map((name) => join(parent, name));
  const candidates = await Promise.all(
    directories.map(async (directory) => ({ directory, evaluations: await readEvaluations(directory) })),
  );
  const seeds = candidates.filter(({ evaluations }) => evaluations.length > 0);
  const configs = await Promise.all(seeds.map(({ directory }) => loadConfig(join(directory, "config.yaml"))));
  for (const [i, config] of configs.entries()) {
    const sameSeedIndex = configs.findIndex(({ seed }) => seed === config.seed);
    const createError = (otherIndex: number, reason: string): Error =>
      new SettingError(
        `${seeds[otherIndex].directory} and ${seeds[i].directory} ${reason}, so they cannot be pooled. Name each run`,
      );
    if (!isDeepStrictEqual(getTrainingSettings(config), getTrainingSettings(configs[0])))
      throw createError(0, "differ in more than their seed");
    if (sameSeedIndex < i) throw createError(sameSeedIndex, "have the same seed");
  }
  return seeds;
}

/** The settings that determine what a run learns, excluding its seed. */
function getTrainingSettings(config: Config): unknown {
  const { seed, output, device, local, tinker, eval: _, check, ...training } = config;
  return omitDevices(training);
}

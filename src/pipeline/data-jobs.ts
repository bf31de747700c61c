// `data build` and `data filter`: each data stage alone. Their config needs no model and nothing to train.
import { getUntrainedSettings, loadRenderer } from "../model/chat/renderer.ts";
import { findCheckpoint, locateModel } from "../model/checkpoint/metadata.ts";
import { ModelRegistry } from "../registry/model-registry.ts";
import type { ScoreFunction } from "../registry/scorers.ts";
import { getRunPaths, withRunLock } from "../run/directory.ts";
import type { BuildResult } from "../synthesis/build.ts";
import type { TeacherEstimate } from "../synthesis/estimate.ts";
import type { FilterResult } from "../synthesis/filter.ts";
import { loadPrompts } from "../train/datasets.ts";
import { ConflictError, NotFoundError, SettingError } from "../util/errors.ts";
import type { JobOptions } from "../util/progress.ts";
import { checkDataConfig } from "./config/check.ts";
import { type ConfigSource, loadChecked } from "./config/load.ts";
import type { DataConfig } from "./config/schema.ts";
import { estimateTeacher, getFilterSource, runBuildStage, runFilterStage } from "./data-stages.ts";

export interface DataJobOptions extends JobOptions {
  config: ConfigSource;
  /** Such as "data.attempts=5". */
  overrides?: readonly string[];
}

export interface FilterOptions extends DataJobOptions {
  /** Default: the config's cold start, or else its `model`. */
  model?: string;
  /** Overrides the config's scorer. */
  quality?: ScoreFunction;
}

async function loadBuildConfig({ config: source, overrides }: DataJobOptions): Promise<DataConfig> {
  const config = await loadChecked(source, overrides, checkDataConfig);
  if (!config.data?.sources) throw new SettingError("There is nothing to build from: the config has no data.sources");
  return config;
}

/** Writes cold-start data. The teacher's responses are cached, so a second call repeats no request. */
export async function buildData(options: DataJobOptions): Promise<BuildResult> {
  const config = await loadBuildConfig(options);
  return withRunLock(config.output, options, (signal) => runBuildStage(config, { ...options, signal }));
}

/** The calls and tokens that `buildData` would take. */
export async function estimateData(options: DataJobOptions): Promise<TeacherEstimate> {
  return estimateTeacher(await loadBuildConfig(options), options);
}

/** Writes the prompts that are hard for a cold-started model. */
export async function filterData(options: FilterOptions): Promise<FilterResult> {
  const { onProgress, quality } = options;
  const config = await loadChecked(options.config, options.overrides, checkDataConfig);
  const source = getFilterSource(config);
  if (!source) throw new SettingError("There is nothing to filter: the config has no data.filter.prompts");
  const paths = getRunPaths(config.output);
  if (await findCheckpoint(paths.rl)) {
    throw new ConflictError(
      `${config.output} has begun RL, so its prompts stay as they are: set output to a new directory`,
    );
  }
  const name = options.model ?? (await findColdStartModel(config));
  const model = await locateModel(name, options);
  const renderer = await loadRenderer(model.directory, model.checkpoint?.metadata ?? getUntrainedSettings());
  const { rows } = await loadPrompts(source, { ...options, renderer, limits: config.limits });

  return withRunLock(config.output, options, async (signal) => {
    const local = { ...config.local, device: config.device };
    await using registry = new ModelRegistry({ signal, onProgress, local, cache: paths.dataResponseCache });
    const scoring = { registry, models: config, userFunctions: { quality }, baseModel: model.pinnedName };
    return await runFilterStage(config, scoring, rows, {
      model,
      openGenerator: async () => (await registry.openGenerator(name)).writer,
    });
  });
}

async function findColdStartModel({ sft, output, model }: DataConfig): Promise<string> {
  const name = sft ? (await findCheckpoint(getRunPaths(output).sft))?.directory : model;
  if (name) return name;
  if (sft) throw new NotFoundError(`${output} has no cold start yet: run "dpwriter sft" first`);
  throw new SettingError("Name the cold-started model with --model");
}

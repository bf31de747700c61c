// Opens a run: resolves its model, and builds the contexts that its stages take.
import { sep } from "node:path";
import type { Engine } from "../engine/types.ts";
import { detectLanguageByRatio } from "../method/text.ts";
import { getCurrentDate, loadRenderer } from "../model/chat/renderer.ts";
import { type Checkpoint, locateModel } from "../model/checkpoint/metadata.ts";
import { readModelConfig } from "../model/config/model-config.ts";
import { READER_VERSION } from "../model/config/reader-version.ts";
import { ModelRegistry } from "../registry/model-registry.ts";
import { findResumeCheckpoint } from "../run/checkpoint-recovery.ts";
import { getRunPaths, type RunRecord, readRunRecord } from "../run/directory.ts";
import type { ScoringContext, UserFunctions } from "../train/choose-method.ts";
import type { TrainingContext } from "../train/context.ts";
import { InputError, SettingError, wrapInputError } from "../util/errors.ts";
import { addErrorSource, resolveUserPath } from "../util/files.ts";
import type { JobOptions } from "../util/progress.ts";
import { deriveSeed } from "../util/random.ts";
import type { Config } from "./config/schema.ts";
import { createChangedSettingsError } from "./resume-settings.ts";
import { createStageHooks } from "./stage-hooks.ts";

export interface RunContext {
  config: Config;
  record: RunRecord;
  /** The checkpoint that `config.model` names, if it is not a base model. */
  start?: Checkpoint;
  training: TrainingContext;
  scoring: ScoringContext;
}

/** Downloads the model if necessary, but loads no weights. Disposing of the result closes every model opened since. */
export async function openRun(
  config: Config,
  options: JobOptions & UserFunctions,
): Promise<RunContext & AsyncDisposable> {
  const { signal, onProgress } = options;
  const { format, tuning, limits, seed } = config;
  const paths = getRunPaths(config.output);
  const storedRecord = await readRunRecord(paths.root);
  const latest = storedRecord && (await findResumeCheckpoint(paths.root));
  const resumedRecord = latest && storedRecord;
  await using resources = new AsyncDisposableStack();
  const registry = resources.use(
    new ModelRegistry({
      signal,
      onProgress,
      modelReaderVersion: resumedRecord?.readerVersion,
      local: { ...config.local, device: config.device },
      cache: paths.responseCache,
    }),
  );

  const pinnedRecord = resumedRecord?.model === config.model ? resumedRecord : undefined;
  const tinker = config.engine === "tinker" ? config.tinker : undefined;
  // A Tinker server has the weights. A run that already has a checkpoint resumes whatever its architecture.
  const check = pinnedRecord ? async () => {} : assertConvertible;
  const locateOptions = { ...registry.options, ...(tinker && { withWeights: false, check }) };
  const locatedModel = pinnedRecord
    ? await locateModel(pinnedRecord.pinned, { ...locateOptions, readerVersion: latest?.metadata.readerVersion }).catch(
        addErrorSource(paths.record),
      )
    : await locateModel(config.model, locateOptions);
  const { directory: modelDirectory, pinnedName: baseModel, checkpoint: start } = locatedModel;
  const newRecord: RunRecord = {
    model: config.model,
    pinned: start?.directory ?? baseModel,
    date: start?.metadata.date ?? getCurrentDate(),
    readerVersion: READER_VERSION,
  };
  const record = pinnedRecord ?? (resumedRecord ? chooseRecord(paths.root, resumedRecord, newRecord) : newRecord);

  const engine: Engine = tinker
    ? await registry.getOrOpen("tinker", async () => {
        const { TinkerEngine } = await import("../engine/tinker/engine.ts");
        return new TinkerEngine(tinker, paths.exportTest);
      })
    : await registry.getLocalEngine();
  assertValidStart(config, start, pinnedRecord !== undefined);
  const metadata = {
    version: 1,
    base: baseModel,
    engine: config.engine,
    format,
    addsTokens: start && !start.metadata.foreign ? start.metadata.addsTokens : engine.addsTokens,
    date: record.date,
    // These two determine the token ids, which a resumed run must keep.
    inherited: (latest ?? start)?.metadata.inherited,
    readerVersion: (latest ?? start)?.metadata.readerVersion ?? READER_VERSION,
  } as const;
  const renderer = await loadRenderer(modelDirectory, metadata);
  const { readerVersion } = record;
  if (readerVersion === 1) renderer.detectLanguage = detectLanguageByRatio;
  const spec = {
    directory: modelDirectory,
    name: baseModel,
    tokenizer: renderer.tokenizer,
    trainedTokens: renderer.trainedTokens,
    tuning,
    seed: deriveSeed(seed, "weights"),
    example: tinker && renderer.example({ instruction: "Write a story." }),
    signal,
    onProgress,
  };
  const scoring = { registry, models: config, userFunctions: options, baseModel };
  const hooks = createStageHooks(config, record, spec, scoring);
  const training = { paths, seed, engine, spec, metadata, hooks, renderer, limits, readerVersion, signal, onProgress };
  return Object.assign(resources.move(), { config, record, start, training, scoring });
}

/** A server trains more architectures than a checkpoint can hold, or than `write`, `eval` and `export` can read. */
async function assertConvertible(modelDirectory: string): Promise<void> {
  await readModelConfig(modelDirectory).catch((cause) => {
    if (!(cause instanceof InputError)) throw cause;
    const reason =
      "engine=tinker copies the weights into each checkpoint, so it supports the same models as engine=local";
    throw wrapInputError(cause, `${cause.message}. ${reason}`);
  });
}

/** For a resumed run whose `model` differs from the stored name. It must be called before run.json is rewritten. */
function chooseRecord(runDirectory: string, stored: RunRecord, current: RunRecord): RunRecord {
  if (current.pinned === stored.pinned) return stored;
  // RL may start from the run's own cold start.
  if (current.pinned.startsWith(runDirectory + sep)) return current;
  const change = `model was ${JSON.stringify(stored.pinned)}, and is now ${JSON.stringify(current.pinned)}`;
  throw createChangedSettingsError(runDirectory, [change]);
}

/** `isPinned` means that run.json already records `start`. */
function assertValidStart(config: Config, start: Checkpoint | undefined, isPinned: boolean): void {
  const { model, format, engine } = config;
  // An external adapter has not been trained on any format.
  const startFormat = start?.metadata.foreign ? undefined : start?.metadata.format;
  if (start && (start.metadata.engine !== engine || JSON.stringify(startFormat ?? format) !== JSON.stringify(format))) {
    throw new SettingError(`${model} was trained with another format or engine than this config has`);
  }
  // An unfinished stage deletes its older checkpoints when it continues, but this run needs `start` until it ends.
  const { step = 0, steps = 0 } = start?.metadata ?? {};
  if (!isPinned && step < steps && start?.directory !== resolveUserPath(model)) {
    throw new SettingError(`${model} is unfinished, at step ${step} of ${steps}. Finish it, or name a checkpoint`);
  }
  if (!startFormat && !config.sft && format.layout !== "answer") {
    throw new SettingError(
      `${model} has had no cold start, so it cannot write the format. Add an sft section, name a run as the model, or set format.layout=answer`,
    );
  }
}

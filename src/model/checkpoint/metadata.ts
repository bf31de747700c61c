// Checkpoint metadata, and the lookup of a model by name: a run, stage, checkpoint, PEFT adapter, directory or hub id.
import { existsSync } from "node:fs";
import { readdir } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { z } from "zod";
import type { Format } from "../../method/format.ts";
import { FormatError, getErrorMessage, InputError, NotFoundError, wrapInputError } from "../../util/errors.ts";
import { addErrorSource, createVersionSchema, readJson, readOptionalJson, resolveUserPath } from "../../util/files.ts";
import { inheritedTokenizerSchema } from "../chat/chat.ts";
import { getCurrentDate, getUntrainedSettings, type RendererSettings } from "../chat/renderer.ts";
import { PEFT_CONFIG, readPeftConfig } from "../config/adapter-config.ts";
import { readExportRecord, trainingStateSchema } from "../config/export-record.ts";
import { readModelConfig } from "../config/model-config.ts";
import { READER_VERSION, type ReaderVersion } from "../config/reader-version.ts";
import { type ResolvedModel, type ResolveOptions, resolveModel } from "../hub/resolve.ts";
import { isPeftAdapter } from "../peft/adapter.ts";
import { readInheritedSettings } from "../peft/token-rows.ts";
import { verifyCheckpoint } from "./integrity.ts";

export const RUN_FILE = "run.json";
export const METADATA_FILE = "checkpoint.json";

/** The schema of checkpoint.json: what loading a checkpoint needs in addition to the engine's files. */
const metadataSchema = z.object({
  version: createVersionSchema(1),
  /** A hub id with its commit, or a path. */
  base: z.string(),
  engine: z.enum(["local", "tinker"]),
  ...trainingStateSchema.shape,
  /** The step at which its stage was to end. */
  steps: z.int().nonnegative().optional(),
  /** The held-out reward, if it was measured at this step. */
  reward: z.number().optional(),
  inherited: inheritedTokenizerSchema.optional(),
  /** Marks an external PEFT adapter without a cold start. It writes no plan, and may be trained to any format. */
  foreign: z.boolean().optional(),
});

export type CheckpointMetadata = z.output<typeof metadataSchema>;

export function formatCheckpointName(step: number): string {
  return `step-${`${step}`.padStart(6, "0")}`;
}

/** Lists checkpoint directories, oldest first. A checkpoint is renamed to `step-N` only once it is complete. */
export async function listCheckpoints(directory: string): Promise<string[]> {
  const names = await readdir(directory).catch((cause) => {
    // An unreadable directory must not count as empty, or its stage would restart from step 0.
    if (["ENOENT", "ENOTDIR", "ENAMETOOLONG"].includes(cause.code)) return [];
    throw new InputError(getErrorMessage(cause), { cause });
  });
  const steps = names.filter((name) => /^step-(\d{6}|[1-9]\d{6,14})$/.test(name)).map((name) => Number(name.slice(5)));
  return steps.sort((a, b) => a - b).map((step) => join(directory, formatCheckpointName(step)));
}

export interface Checkpoint {
  directory: string;
  metadata: CheckpointMetadata;
}

/** The checkpoint at `path`, or the latest one under it. */
export async function findCheckpoint(path: string): Promise<Checkpoint | undefined> {
  const stages = existsSync(join(path, RUN_FILE)) ? ["sft", "rl"] : ["."];
  const checkpointsByStage = await Promise.all(stages.map((stage) => listCheckpoints(join(path, stage))));
  const stepDirectory = checkpointsByStage.flat().at(-1);
  if (stepDirectory) return readStepCheckpoint(stepDirectory);
  return existsSync(join(path, METADATA_FILE))
    ? { directory: path, metadata: await readJson(join(path, METADATA_FILE), metadataSchema) }
    : undefined;
}

/** Reads the metadata of one of the directories that `listCheckpoints` returns. */
export async function readStepCheckpoint(directory: string): Promise<Checkpoint> {
  const metadataPath = join(directory, METADATA_FILE);
  const metadata = await readOptionalJson(metadataPath, metadataSchema);
  if (!metadata) throw new FormatError(`${directory}: the checkpoint has lost its ${METADATA_FILE}`);
  // A resume uses `metadata.step`, so a wrong value would drop the metrics of completed steps.
  if (basename(directory) !== formatCheckpointName(metadata.step)) {
    throw new FormatError(
      `${metadataPath}: step is ${metadata.step}, but the directory is named ${basename(directory)}; expected ${formatCheckpointName(metadata.step)}`,
    );
  }
  return { directory, metadata };
}

/** An earlier checkpoint has other weights, so it is suggested and never substituted. */
async function assertIntact({ directory }: Checkpoint, signal?: AbortSignal): Promise<void> {
  await verifyCheckpoint(join(directory, METADATA_FILE), { signal }).catch(async (cause) => {
    const hasEarlier = (await listCheckpoints(dirname(directory))).indexOf(directory) > 0;
    if (!(cause instanceof InputError && hasEarlier)) throw cause;
    const advice = `Name an earlier checkpoint in ${dirname(directory)}, or resume the run to repeat the lost steps`;
    throw wrapInputError(cause, `${cause.message}. ${advice}`);
  });
}

/** The base model, and the checkpoint that applies to it. */
export interface LocatedModel extends ResolvedModel {
  checkpoint?: Checkpoint;
}

export async function locateModel(
  model: string,
  options: ResolveOptions & { readerVersion?: ReaderVersion } = {},
): Promise<LocatedModel> {
  const path = resolveUserPath(model);
  const checkpoint = await findCheckpoint(path);
  if (!checkpoint && existsSync(join(path, RUN_FILE)))
    throw new NotFoundError(`${path}: this run has no checkpoint yet`);
  if (checkpoint) await assertIntact(checkpoint, options.signal);
  const resolveBase = (file: string, name: string, readerVersion: ReaderVersion): Promise<ResolvedModel> =>
    resolveModel(name, { check: (directory) => readModelConfig(directory, readerVersion), ...options }).catch(
      addErrorSource(file),
    );
  if (checkpoint) {
    const { directory, metadata } = checkpoint;
    return {
      ...(await resolveBase(join(directory, METADATA_FILE), metadata.base, metadata.readerVersion)),
      checkpoint,
    };
  }

  // An export uses the reader version of the run that produced it.
  const readReaderVersion = async (directory: string): Promise<ReaderVersion> =>
    (await readExportRecord(directory))?.trained?.readerVersion ?? options.readerVersion ?? READER_VERSION;
  const { check = async (directory) => readModelConfig(directory, await readReaderVersion(directory)) } = options;
  const checkModelOrAdapter = (directory: string): Promise<unknown> =>
    isPeftAdapter(directory) && !existsSync(join(directory, "config.json"))
      ? readPeftConfig(directory)
      : check(directory);
  const resolved = await resolveModel(model, { ...options, check: checkModelOrAdapter });
  let base = resolved;
  if (isPeftAdapter(resolved.directory)) {
    const baseName = await readAdapterBaseName(resolved.directory);
    base = await resolveBase(
      join(resolved.directory, PEFT_CONFIG),
      baseName,
      await readReaderVersion(resolved.directory),
    );
  }
  const { trained } = (await readExportRecord(resolved.directory)) ?? (await readExportRecord(base.directory)) ?? {};
  if (base === resolved && !trained) return resolved;

  // A merged export is a checkpoint whose directory is also its base model.
  const externalAdapterFields = {
    ...getUntrainedSettings(),
    step: 0,
    foreign: true,
    readerVersion: READER_VERSION,
  } as const;
  const metadata: CheckpointMetadata = {
    version: 1,
    base: base.pinnedName,
    engine: "local",
    ...(trained ?? externalAdapterFields),
  };
  if (base !== resolved)
    metadata.inherited = await readInheritedSettings(resolved.directory, {
      directory: base.directory,
      tokenizer: metadata,
    });
  return { ...base, checkpoint: { directory: resolved.directory, metadata } };
}

async function readAdapterBaseName(directory: string): Promise<string> {
  const { base_model_name_or_path: base, revision, file } = await readPeftConfig(directory);
  if (!base) throw new FormatError(`${file}: set base_model_name_or_path to the model that the adapter was trained on`);
  return revision && !existsSync(base) ? `${base}@${revision}` : base;
}

/** A dpwriter checkpoint keeps its format. Any other model, including an external adapter, is trained to `format`. */
export function getTrainingRendererSettings(
  checkpoint: Checkpoint | undefined,
  format: Format,
  addsTokens = true,
): RendererSettings {
  const metadata = checkpoint?.metadata;
  return metadata && !metadata.foreign
    ? metadata
    : { format, addsTokens, date: getCurrentDate(), inherited: metadata?.inherited };
}

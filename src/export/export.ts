import { existsSync } from "node:fs";
import { realpath, stat } from "node:fs/promises";
import { basename, dirname, join, relative, sep } from "node:path";
import type { StoredType } from "../engine/local/backends/ggml/weight-math.ts";
import { locateModel, RUN_FILE } from "../model/checkpoint/metadata.ts";
import { trainingStateSchema } from "../model/config/export-record.ts";
import { SettingError } from "../util/errors.ts";
import { resolveUserPath } from "../util/files.ts";
import { sum } from "../util/numbers.ts";
import { chooseDefaultPath, computeSourceIds } from "../util/overwrite.ts";
import type { JobOptions } from "../util/progress.ts";
import type { QuantizationReport } from "./quantization.ts";
import { describeQuantization, EXPORT_FORMATS, EXPORT_TYPES, type ExportFormat } from "./settings.ts";

export interface ExportOptions extends JobOptions {
  /** A run, one of its checkpoints, a PEFT adapter, a model directory or a hub id. */
  model: string;
  format: ExportFormat;
  /** How weights are stored. Default: f16 in a GGUF, else f32. */
  type?: StoredType;
  /** A directory that is new, empty or an unedited export of `model`. Default: the model's name with the format. */
  output?: string;
}

export interface ExportResult {
  output: string;
  format: ExportFormat;
  type: StoredType;
  base: string;
  /** The directory of the trained weights, if any. */
  checkpoint?: string;
  files: string[];
  bytes: number;
  rounding: QuantizationReport;
  /** `rounding` as a sentence. */
  roundingNote: string;
}

/** A warning is emitted if `rounding.kept` is below this fraction. */
const MIN_RETAINED_FRACTION = 0.9;

/** A stage or checkpoint is named with its run, and a run by its path under `runs/`: `grpo-0` for `runs/grpo/0`. */
function getExportName(path: string): string {
  const name = basename(path).replace(/@\w+$/, "");
  const isRun = existsSync(join(path, RUN_FILE));
  if (!isRun) return /^(sft|rl|best|step-\d+)$/.test(name) ? `${getExportName(dirname(path))}-${name}` : name;
  const segments = relative(".", path).split(sep);
  const runsIndex = segments.lastIndexOf("runs", -2);
  return runsIndex < 0 ? name : segments.slice(runsIndex + 1).join("-");
}

/** Writes a model in a form that other tools load. */
export async function exportModel(options: ExportOptions): Promise<ExportResult> {
  const { model, format, signal, onProgress } = options;
  if (!EXPORT_FORMATS.includes(format)) {
    throw new SettingError(`The format "${format}" is not one of ${EXPORT_FORMATS.join(", ")}`);
  }
  const type = (options.type?.toLowerCase() ?? EXPORT_TYPES[format][0]) as StoredType;
  if (!EXPORT_TYPES[format].includes(type)) {
    throw new SettingError(
      `The ${format} format cannot be stored as "${type}": use ${EXPORT_TYPES[format].join(", ")}`,
    );
  }
  const name = getExportName(resolveUserPath(model));
  if (/\.gguf$/i.test(options.output ?? "")) {
    throw new SettingError(`${options.output}: give a directory, which gets a model.gguf and a Modelfile`);
  }

  const { assertIsNotInput, checkOutput, replaceDirectory, writeFiles } = await import("./output-directory.ts");
  const sourceIds = computeSourceIds([await realpath(resolveUserPath(model)).catch(() => model)]);
  const isReplaceable = (path: string): Promise<boolean> =>
    checkOutput(path, sourceIds, signal).then(
      () => true,
      () => false,
    );
  const defaultOutput = resolveUserPath(`${name}-${format === "gguf" ? `${type}-gguf` : format}`);
  const output =
    options.output === undefined
      ? await chooseDefaultPath(defaultOutput, "", isReplaceable)
      : resolveUserPath(options.output);
  const located = await locateModel(model, { signal, onProgress });
  const { directory, pinnedName: base, checkpoint } = located;
  // The input's own files fail `checkOutput` too, whose advice to delete them would be wrong.
  await assertIsNotInput(output, [directory, checkpoint?.directory ?? directory]);
  await checkOutput(output, sourceIds, signal);

  const { withSource } = await import("./source.ts");
  const { formatModelCard } = await import("./card.ts");
  const { writePeft } = await import("./peft.ts");
  const { writeMerged } = await import("./merged.ts");
  const { writeGguf } = await import("./gguf.ts");
  const write = { peft: writePeft, merged: writeMerged, gguf: writeGguf }[format];
  const metadata = checkpoint?.metadata;
  // Parsing drops the fields that an export does not record.
  const trained = metadata && !metadata.foreign ? trainingStateSchema.parse(metadata) : undefined;
  let rounding: QuantizationReport = { error: 0 };
  const files = await withSource(located, { signal, onProgress }, (source) =>
    replaceDirectory(output, { version: 1, trained, sourceIds }, options, async (temporaryDirectory) => {
      rounding = await write(source, temporaryDirectory, type, name);
      await writeFiles(temporaryDirectory, { "README.md": formatModelCard(source, { name, format, type, rounding }) });
    }),
  );

  const roundingNote = describeQuantization(rounding);
  if ((rounding.kept ?? 1) < MIN_RETAINED_FRACTION) {
    const message = `${type} rounds away part of the training. ${roundingNote} f32 keeps it all.`;
    onProgress?.({ type: "warning", message });
  }
  const sizes = await Promise.all(files.map(async (file) => (await stat(join(output, file))).size));
  return {
    output,
    format,
    type,
    base,
    checkpoint: checkpoint?.directory,
    files,
    bytes: sum(sizes),
    rounding,
    roundingNote,
  };
}

import { join } from "node:path";
import { z } from "zod";
import { aspectsSchema } from "../../method/aspects.ts";
import { LAYOUTS } from "../../method/format.ts";
import { checksumsSchema } from "../../util/checksums.ts";
import { createVersionSchema, readOptionalJson } from "../../util/files.ts";
import { readerVersionSchema } from "./reader-version.ts";

export const EXPORT_FILE = "dpwriter.json";

/** The format and step to which a model was trained. Checkpoints and exports both record them. */
export const trainingStateSchema = z.object({
  format: z.object({ layout: z.enum(LAYOUTS), aspects: aspectsSchema }),
  addsTokens: z.boolean(),
  date: z.iso.date(),
  readerVersion: readerVersionSchema,
  step: z.int().nonnegative(),
});

/** The schema of dpwriter.json, which marks a directory as an export and records its format. */
const recordSchema = z.object({
  version: createVersionSchema(1),
  /** Absent if the model had no cold start. */
  trained: trainingStateSchema.optional(),
  files: z.array(z.string()),
  /** The provenance of `files`, which a later export checks before it replaces them. Release 0.1.0 stored none. */
  sourceIds: z.array(z.string()).optional(),
  checksums: checksumsSchema.optional(),
});

export type ExportRecord = z.output<typeof recordSchema>;

export function readExportRecord(directory: string): Promise<ExportRecord | undefined> {
  return readOptionalJson(join(directory, EXPORT_FILE), recordSchema);
}

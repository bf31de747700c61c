// The checksums in checkpoint.json, and their verification.
import { basename, dirname, join } from "node:path";
import { z } from "zod";
import { checksumsSchema, computeChecksum, computeFileChecksum, computeFileChecksums } from "../../util/checksums.ts";
import { FormatError } from "../../util/errors.ts";
import { readJson } from "../../util/files.ts";
import { scanTensorFile } from "./tensor-scan.ts";

export interface VerifyOptions {
  /** Also verifies the optimizer state, which only a resume reads. */
  includeOptimizer?: boolean;
  signal?: AbortSignal;
}

const WEIGHTS_FILE = "weights.safetensors";
const OPTIMIZER_FILE = "optimizer.safetensors";

/** Preserves the order of the keys, on which the metadata's own checksum depends. */
const metadataSchema = z.record(z.string(), z.unknown());
const storedChecksumsSchema = z.object({ checksums: checksumsSchema.optional() });

/** `base` is excluded, so that a user can point it at a base model that has moved. */
function computeMetadataChecksum({ base, checksums, ...fields }: Record<string, unknown>): string {
  return computeChecksum(JSON.stringify(fields));
}

/** Returns `metadata` with its own checksum and those of `fileNames`, which are in the directory of `metadataPath`. */
export async function addChecksums(
  metadataPath: string,
  metadata: Record<string, unknown>,
  fileNames: readonly string[],
): Promise<Record<string, unknown>> {
  const checksums = await computeFileChecksums(dirname(metadataPath), fileNames);
  return { ...metadata, checksums: { ...checksums, [basename(metadataPath)]: computeMetadataChecksum(metadata) } };
}

/** Throws a `FormatError` that names the first damaged file of the checkpoint that `metadataPath` describes. */
export async function verifyCheckpoint(metadataPath: string, options: VerifyOptions = {}): Promise<void> {
  const { includeOptimizer = false, signal } = options;
  const directory = dirname(metadataPath);
  const metadata = await readJson(metadataPath, metadataSchema);
  const { checksums } = await readJson(metadataPath, storedChecksumsSchema);
  if (!checksums) {
    // Release 0.1.0 stored no checksums. A cluster's adapters may hold zero blocks, so they cannot be scanned.
    if (metadata.engine !== "local") return;
    await scanTensorFile(join(directory, WEIGHTS_FILE), signal);
    if (includeOptimizer) await scanTensorFile(join(directory, OPTIMIZER_FILE), signal);
    return;
  }

  function assertChecksum(name: string, actual: string): void {
    if (actual === checksums?.[name]) return;
    const expected = checksums?.[name] ?? "none";
    throw new FormatError(`${join(directory, name)} is damaged: its CRC-32 is ${actual}; expected ${expected}`);
  }
  const metadataName = basename(metadataPath);
  assertChecksum(metadataName, computeMetadataChecksum(metadata));
  for (const name of new Set([WEIGHTS_FILE, ...(includeOptimizer ? Object.keys(checksums) : [])])) {
    if (name !== metadataName) assertChecksum(name, await computeFileChecksum(join(directory, name), signal));
  }
}

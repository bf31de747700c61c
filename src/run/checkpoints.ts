import { mkdir, open, readdir, rename, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { addChecksums } from "../model/checkpoint/integrity.ts";
import {
  type CheckpointMetadata,
  formatCheckpointName,
  listCheckpoints,
  METADATA_FILE,
} from "../model/checkpoint/metadata.ts";
import { getErrorMessage } from "../util/errors.ts";

/** The part of a trainer that writes and deletes its checkpoint files. */
interface CheckpointWriter {
  save(directory: string): Promise<void>;
  deleteRemoteState?(directory: string): Promise<void>;
}

/** Saves atomically, by renaming a temporary directory, and then deletes all but the last `keepCount` checkpoints. */
export async function saveCheckpoint(
  stageDirectory: string,
  trainer: CheckpointWriter,
  metadata: CheckpointMetadata,
  keepCount: number,
): Promise<string> {
  const temporaryDirectory = join(stageDirectory, ".partial");
  const destination = join(stageDirectory, formatCheckpointName(metadata.step));
  async function deleteTemporaryDirectory(): Promise<void> {
    await trainer.deleteRemoteState?.(temporaryDirectory);
    await rm(temporaryDirectory, { recursive: true, force: true });
  }
  try {
    await deleteTemporaryDirectory();
    await mkdir(temporaryDirectory, { recursive: true });
    await trainer.save(temporaryDirectory);
    const metadataPath = join(temporaryDirectory, METADATA_FILE);
    const metadataWithChecksums = await addChecksums(metadataPath, metadata, await readdir(temporaryDirectory));
    await writeFile(metadataPath, `${JSON.stringify(metadataWithChecksums, null, 2)}\n`);
    for (const name of await readdir(temporaryDirectory)) await syncFile(join(temporaryDirectory, name));
    await syncDirectory(temporaryDirectory);
    await rename(temporaryDirectory, destination);
    await syncDirectory(stageDirectory);
  } catch (cause) {
    await deleteTemporaryDirectory();
    const message = `${destination} could not be saved (${getErrorMessage(cause)}). Earlier checkpoints are intact`;
    throw new Error(message, { cause });
  }
  for (const expiredDirectory of (await listCheckpoints(stageDirectory)).slice(0, -keepCount)) {
    await rename(expiredDirectory, temporaryDirectory);
    await deleteTemporaryDirectory();
  }
  return destination;
}

/** Calls fsync, so that the file survives a power failure. */
export async function syncFile(path: string, flags = "r+"): Promise<void> {
  await using handle = await open(path, flags);
  await handle.sync();
}

async function syncDirectory(directory: string): Promise<void> {
  if (process.platform !== "win32") await syncFile(directory, "r");
}

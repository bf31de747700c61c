import { createHash } from "node:crypto";
import { existsSync } from "node:fs";
import { mkdir, rename, rm, symlink } from "node:fs/promises";
import { dirname, relative } from "node:path";
import { type DownloadSource, downloadAndVerify } from "../../util/download.ts";
import { withBlockingLock } from "../../util/lock.ts";
import type { JobOptions } from "../../util/progress.ts";
import { getCachePath, getLockPath } from "./cache.ts";
import { createConnectionError, fetchFile, type HubEntry, type HubRepo } from "./client.ts";

interface RemoteFile extends HubEntry {
  repo: HubRepo;
  commit: string;
  path: string;
}

/** Downloads `file`, verifies it, and atomically links it into its snapshot directory. */
export async function downloadFile(file: RemoteFile, options: JobOptions): Promise<void> {
  const hash = file.lfs_sha256 ?? file.blob_id;
  const blobPath = getCachePath(file.repo, "blobs", hash);
  const linkPath = getCachePath(file.repo, "snapshots", file.commit, file.path);
  for (const path of [blobPath, linkPath]) await mkdir(dirname(path), { recursive: true });

  // Losing the lock is safe, because every writer puts the same bytes at the same offsets.
  const lockOptions = {
    lockfilePath: getLockPath(file.repo, hash),
    waiting: `Waiting for another download of ${file.path}`,
  };
  await withBlockingLock({ ...options, ...lockOptions }, async () => {
    if (existsSync(linkPath)) return;
    if (!existsSync(blobPath)) await downloadBlob(file, blobPath, options);
    await rm(linkPath, { force: true });
    // Where links are not allowed, as on Windows by default, the snapshot holds the file itself.
    await symlink(relative(dirname(linkPath), blobPath), linkPath).catch(() => rename(blobPath, linkPath));
  });
}

async function downloadBlob(file: RemoteFile, blobPath: string, { signal, onProgress }: JobOptions): Promise<void> {
  const source: DownloadSource = {
    description: `${file.repo.id}: the download of ${file.path}`,
    size: file.size,
    // Large files are identified by their SHA-256, the others by their git hash.
    expectedDigest: file.lfs_sha256 ?? file.blob_id,
    createHash: () => (file.lfs_sha256 ? createHash("sha256") : createHash("sha1").update(`blob ${file.size}\0`)),
    fetchRange: (start) => fetchFile(file.repo, { ...file, start }, signal),
    createConnectionError: (cause) => createConnectionError(file.repo, cause),
  };
  const partialPath = `${blobPath}.dpwriter.incomplete`;
  const task = `Downloading ${file.path}`;
  await downloadAndVerify(source, partialPath, {
    signal,
    onProgress,
    onBytes: (done) => onProgress?.({ type: "progress", task, done, total: file.size, unit: "bytes" }),
  });
  await rename(partialPath, blobPath);
}

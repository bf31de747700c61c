// Downloads a model's current weights and converts them to a checkpoint's weights.safetensors.
import { mkdir, rm } from "node:fs/promises";
import { basename, join } from "node:path";
import { extract } from "tar";
import { z } from "zod";
import { importPeft, isPeftAdapter } from "../../model/peft/adapter.ts";
import { InputError, ServerSetupError, wrapInputError } from "../../util/errors.ts";
import { type BaseModel, importFullWeights } from "../local/import-weights.ts";
import { RequestRejectedError } from "./connection.ts";
import type { RemoteCheckpoint, RemoteModel } from "./remote-model.ts";

/** Weights and their configs. Each is written under its base name, so none can leave the target directory. */
const EXPORTED_FILE = /\.(safetensors|json)$/;

const fileUrlsSchema = z.object({ urls: z.record(z.string(), z.string()) });

export async function exportWeights(model: RemoteModel, base: BaseModel, outputDirectory: string): Promise<void> {
  const { isHosted } = model.connection;
  const checkpoint = await model.save(isHosted ? "save_weights_external" : "save_weights_for_sampler");
  const downloadDirectory = join(outputDirectory, "download");
  try {
    await mkdir(downloadDirectory);
    await (isHosted ? downloadFiles : downloadArchive)(model, checkpoint, downloadDirectory);
    // A server that merges adapters into the weights sends the whole model.
    if (isPeftAdapter(downloadDirectory)) await importPeft(downloadDirectory, outputDirectory);
    else await importFullWeights(downloadDirectory, base, outputDirectory);
  } finally {
    await Promise.all([rm(downloadDirectory, { recursive: true, force: true }), model.deleteCheckpoint(checkpoint.id)]);
  }
}

/** Runs `exportWeights` in `scratchDirectory`, so that an export that cannot work fails before training. */
export async function assertExportable(model: RemoteModel, base: BaseModel, scratchDirectory: string): Promise<void> {
  const deleteScratch = (): Promise<void> => rm(scratchDirectory, { recursive: true, force: true });
  try {
    await deleteScratch();
    await mkdir(scratchDirectory, { recursive: true });
    await exportWeights(model, base, scratchDirectory);
  } catch (cause) {
    if (!(cause instanceof InputError || cause instanceof RequestRejectedError)) throw cause;
    const { url } = model.connection.settings;
    const message = `Training was not started: the weights on ${url} cannot be saved as a checkpoint (${cause.message})`;
    throw cause instanceof InputError ? wrapInputError(cause, message) : new ServerSetupError(message, { cause });
  } finally {
    await deleteScratch();
  }
}

/** The hosted service returns a signed URL for each file. */
async function downloadFiles(model: RemoteModel, { id }: RemoteCheckpoint, directory: string): Promise<void> {
  const { connection } = model;
  const path = `training_runs/${model.id}/checkpoints/${id}/external_weights_urls`;
  const { urls } = await connection.requestJson({ path, method: "GET" }, fileUrlsSchema);
  for (const [name, url] of Object.entries(urls)) {
    if (EXPORTED_FILE.test(name)) await connection.download(url, join(directory, basename(name)));
  }
}

/** SkyRL returns the URL of a tar archive. */
async function downloadArchive(model: RemoteModel, { name }: RemoteCheckpoint, directory: string): Promise<void> {
  const { connection } = model;
  const response = await connection.send({
    path: `training_runs/${model.id}/checkpoints/${name}/archive`,
    method: "GET",
  });
  const file = join(directory, "archive.tar");
  await connection.download(
    response.headers.location ?? connection.parseJson(response, z.object({ url: z.string() })).url,
    file,
  );
  await extract({
    file,
    cwd: directory,
    strict: true,
    preserveOwner: false,
    filter: (path, entry) => entry.type === "File" && EXPORTED_FILE.test(path),
    onEntry: (entry) => {
      entry.path = basename(entry.path);
    },
  });
}

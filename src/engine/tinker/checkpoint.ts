// A checkpoint is tinker.json, the server's path to the weights and optimizer state, and weights.safetensors, a copy
// of the weights that `write` and `export` read without a server.
import { join } from "node:path";
import { z } from "zod";
import { createVersionSchema, readJson, writeJson } from "../../util/files.ts";
import type { BaseModel } from "../local/import-weights.ts";
import { exportWeights } from "./export-weights.ts";
import type { RemoteModel } from "./remote-model.ts";

const STATE_FILE = "tinker.json";
const stateSchema = z.object({ version: createVersionSchema(1), path: z.string(), rank: z.int().nonnegative() });

export function readState(directory: string): Promise<z.output<typeof stateSchema>> {
  return readJson(join(directory, STATE_FILE), stateSchema);
}

/** Saves one model's checkpoints, and deletes their state on the server. */
export class CheckpointStore {
  private readonly model: RemoteModel;
  private readonly base: BaseModel;
  /** The id of each state that this store has saved, by its tinker:// path. */
  private readonly savedIds = new Map<string, string>();

  constructor(model: RemoteModel, base: BaseModel) {
    this.model = model;
    this.base = base;
  }

  async save(directory: string): Promise<void> {
    const { model } = this;
    const { id, path } = await model.save("save_weights");
    this.savedIds.set(path, id);
    await writeJson(join(directory, STATE_FILE), { version: 1, path, rank: model.rank });
    await exportWeights(model, this.base, directory);
  }

  /** Keeps a state that an earlier process saved: a copy of the run may need it to resume. */
  async deleteRemoteState(directory: string): Promise<void> {
    const state = await readState(directory).catch(() => undefined);
    const id = state && this.savedIds.get(state.path);
    if (id) await this.model.deleteCheckpoint(id);
  }
}

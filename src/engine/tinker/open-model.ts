// Creates a model on the server, untrained or from a saved state.
import { setTimeout as sleep } from "node:timers/promises";
import { z } from "zod";
import { ServerSetupError } from "../../util/errors.ts";
import type { JobOptions } from "../../util/progress.ts";
import { type Connection, RequestRejectedError } from "./connection.ts";
import { RemoteModel } from "./remote-model.ts";

/** SkyRL's error messages when it cannot load another model. */
const NO_CAPACITY_PATTERN = /Maximum number of LoRA adapters|already has a 'policy' model|register_adapter/i;
/** SkyRL frees a killed run's models within six minutes. */
const CAPACITY_TIMEOUT_MS = 400_000;
const CAPACITY_POLL_INTERVAL_MS = 5000;

const modelSchema = z.object({ model_id: z.string() });

interface ModelRequest {
  baseModel: string;
  /** 0 for full weights. */
  rank: number;
  seed: number;
}

export async function createModel(
  connection: Connection,
  { baseModel, rank, seed }: ModelRequest,
  { signal, onProgress }: JobOptions,
): Promise<RemoteModel> {
  for (let elapsedMs = 0; ; elapsedMs += CAPACITY_POLL_INTERVAL_MS) {
    const body = {
      session_id: connection.sessionId,
      model_seq_id: connection.allocateSequenceId("model"),
      base_model: baseModel,
      lora_config: { rank, seed, train_attn: true, train_mlp: true, train_unembed: false },
    };
    try {
      const requestId = await connection.submit({ path: "create_model", body }, signal);
      const result = connection.parseJson(await connection.waitForResult(requestId, signal), modelSchema);
      return new RemoteModel(connection, result.model_id, rank);
    } catch (cause) {
      if (!(cause instanceof RequestRejectedError)) throw cause;
      if (!NO_CAPACITY_PATTERN.test(cause.message) || elapsedMs >= CAPACITY_TIMEOUT_MS)
        throw new ServerSetupError(cause.message, { cause });
      if (elapsedMs === 0)
        onProgress?.({ type: "warning", message: `${cause.message}. Waiting for a model to be freed` });
      await sleep(CAPACITY_POLL_INTERVAL_MS, null, { signal }).catch(() => signal?.throwIfAborted());
    }
  }
}

/** Rejects with a `RequestRejectedError` if the server cannot load `path`. */
export async function loadModel(
  connection: Connection,
  request: ModelRequest & { path: string; optimizer: boolean },
  job: JobOptions,
): Promise<RemoteModel> {
  const { baseModel, rank, path, optimizer } = request;
  const { signal } = job;
  if (connection.isHosted) {
    // `load_weights` creates the model, whose id the client derives, and takes no `seq_id`.
    const { sessionId } = connection;
    const modelIndex = connection.allocateSequenceId("model");
    const body = { session_id: sessionId, model_seq_id: modelIndex, base_model: baseModel, path, optimizer };
    await connection.waitForResult(await connection.submit({ path: "load_weights", body }, signal), signal);
    return new RemoteModel(connection, `${sessionId}:train:${modelIndex}`, rank);
  }
  const model = await createModel(connection, request, job);
  await using cleanup = new AsyncDisposableStack();
  cleanup.defer(() => model.unload());
  await model.load(path, optimizer, signal);
  cleanup.move();
  return model;
}
